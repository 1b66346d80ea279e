from __future__ import annotations

import ast
from collections.abc import Iterator

from graphcheck.base.events import Span
from graphcheck.base.events.evidence import NotLoaded, Reinitialised, Saved, SavedUntrained
from graphcheck.lint import phrases
from graphcheck.lint.analysis.analysis import Analysis
from graphcheck.lint.findings import Finding, Fix
from graphcheck.lint.rules._rule import Rule, finding, labels, parted
from graphcheck.source import files
from graphcheck.source.project import Project, last_name

_SAVING = ("save_pretrained", "save_file", "save_model", "save_checkpoint", "save_state")
_REFRESHING = ("load_state_dict", "copy_", "lerp_", "mul_", "add_", "update_parameters")


def check(analysis: Analysis) -> Iterator[Finding]:
    for overwritten in analysis.evidence.of(Reinitialised):
        if 2 * len(overwritten.leaves) >= overwritten.loaded:  # fewer are a head, or the last layers
            yield _reinitialised(overwritten)
    saves = [each for each in analysis.evidence.of(SavedUntrained) if _is_meant_for_weights(each)]
    for load in analysis.evidence.of(NotLoaded):
        if load.keys or not saves:  # otherwise it is given that empty file
            yield _not_loaded(load)
    for save in saves:
        yield _saved(save, analysis)


def _reinitialised(seen: Reinitialised) -> Finding:
    lost = len(seen.leaves)
    marks = [
        *labels(seen.loaded_at, f"loads {_matrices(seen.loaded)}", number=1),
        *labels(seen.site, f"overwrites {lost} of {seen.loaded}", number=2, primary=True),
    ]
    caller = parted(seen.site, seen.loaded_at)
    if caller.span != seen.site.span:
        marks += labels(caller, "called from here", number=2)
    found = finding(
        RULE,
        "warning",
        f"the weights that were loaded into {phrases.networks(seen.leaves)} are initialised again",
        seen.site,
        seen.loaded_at,
        (),
        labels=tuple(marks),
        notes=("they are lost before any step has used them, so those layers are trained from scratch",),
        fixes=(Fix("load-last", "initialise before the load, or only the layers that are new"),),
    )
    if seen.hits_new_layers or (lost == seen.loaded and not seen.was_used):
        return found
    return found.as_note("that is right if these layers are meant to start afresh")


def _matrices(count: int) -> str:
    return "1 weight matrix" if count == 1 else f"{count} weight matrices"


def _not_loaded(seen: NotLoaded) -> Finding:
    code = phrases.code(seen.site.span)
    if seen.matches:
        name, key = seen.matches[0]
        detail = f"{name} is stored as {key}, with the same shape"
    elif seen.example[1] is None:
        detail = "the dict that it is given is empty"
    else:
        detail = f"the module has names such as {seen.example[0]}, and the dict has {seen.example[1]}"
    if seen.loaded:
        message = f"{code} leaves out {phrases.plural(len(seen.matches), 'parameter')} that it is given"
    else:
        message = f"{code} loads nothing"
    return finding(
        RULE,
        "warning" if seen.loaded else "error",
        message,
        seen.site,
        None,
        (),
        labels=tuple(labels(seen.site, f"fills {seen.loaded} of {seen.parameters} parameters", primary=True)),
        notes=(detail, "the parameters that are left out keep their initial values, and nothing says so"),
        fixes=(Fix("rename-keys", "rename the keys to the module's names, and check the missing_keys of the result"),),
    )


def _is_meant_for_weights(seen: SavedUntrained) -> bool:
    """An empty entry may be one for options. It counts if the state of a module went into that save."""
    if seen.holds != "an empty entry":
        return True
    if seen.taken_at is None:
        return False
    taken, saved = seen.taken_at.divergence_from(seen.site), seen.site.divergence_from(seen.taken_at)
    statements = [files.statement_at(saved), *files.statements_feeding(saved)]
    return taken.file == saved.file and any(each and each is files.statement_at(taken) for each in statements)


def _saved(seen: SavedUntrained, analysis: Analysis) -> Finding:
    tensors = phrases.plural(seen.tensors, "tensor")
    advice = "check which keys are kept between state_dict() and the save"
    if seen.holds == "first values":
        measured = f"saves {tensors}, as they were before the first step"
        advice = "save the state of the model that the optimizer trains, and take it after the training"
    elif seen.holds == "other weights":
        measured = f"saves {tensors}, all from frozen layers"
    else:
        measured = "saves an empty dict" if seen.holds == "nothing" else "saves an empty dict, and no weight"
    marks = labels(seen.site, measured, primary=True)
    if seen.taken_at and seen.taken_at.span[:2] != seen.site.span[:2] and seen.holds != "first values":
        marks += labels(seen.taken_at, "the state is taken here")
    found = finding(
        RULE,
        "warning",
        f"{phrases.code(seen.site.span)} holds none of the weights that were trained",
        seen.site,
        None,
        (),
        labels=tuple(marks),
        notes=(f"the training of {phrases.networks(seen.trained)} is lost when the script ends",),
        fixes=(Fix("save-trained", advice),),
    )
    project = Project.of_files(analysis.pending_steps.run_facts().training_names().files)
    if other := _other_save(project, [each.site.span for each in analysis.evidence.of(Saved)]):
        return found.as_note(f"that is right if the save on {phrases.line(other, found.blame)} holds them")
    calls = project.all(ast.Call)
    if seen.holds == "first values" and any(last_name(call.func) in _REFRESHING for call in calls):
        return found.as_note("that is right if this is a copy which the script brings up to date later")
    return found


def _other_save(project: Project, seen: list[Span]) -> Span | None:
    """One that has not run, or that writes in a way of its own."""
    lines = {span[:2] for span in seen}
    for call in project.all(ast.Call):
        is_save = project.origin(call.func) == "torch.save" or last_name(call.func) in _SAVING
        if is_save and project.span(call)[:2] not in lines:
            return project.span(call)
    return None


RULE = Rule(
    name="lost-weights",
    check=check,
    summary="A checkpoint's weights never reach the model, or the trained weights never reach the file.",
    severity="warning",
    severity_when="; error for a load that fills nothing; note where it may be meant",
    why="""
        `strict=False` accepts a checkpoint in which no key fits, as when all keys start with `module.`. An initialiser
        that runs after the load overwrites what was loaded. A filter on the keys of `state_dict()` can leave nothing to
        save. In each case the script runs to its end, with other weights than you think.
    """,
    bad="""
        stored = nn.DataParallel(nn.Sequential(nn.Linear(4, 1))).state_dict()
        model = nn.Sequential(nn.Linear(4, 1))
        model.load_state_dict(stored, strict=False)
        model(torch.randn(8, 4)).mean().backward()
    """,
    good="""
        stored = nn.DataParallel(nn.Sequential(nn.Linear(4, 1))).state_dict()
        model = nn.Sequential(nn.Linear(4, 1))
        model.load_state_dict({key.removeprefix("module."): value for key, value in stored.items()})
        model(torch.randn(8, 4)).mean().backward()
    """,
    limits="""
        It sees `load_state_dict`, `from_pretrained` and `torch.save`. It does not see files that safetensors writes, or
        weights that you copy in by hand. A key is matched to a parameter if their shapes are equal, and one name only
        has more dotted parts than the other. If less than half of the loaded matrices are initialised again, that is
        taken to be intended.
    """,
    outranks=("self-copy",),
)
