"""On random programs, plain PyTorch is the judge."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from graphcheck.agent.check import Check
from graphcheck.base.events import BackwardEnd
from tests.random_programs import Program

each_part = pytest.mark.parametrize("seeds", [range(50), range(50, 200)], ids=["first seeds", "more seeds"])


def watched(program, *, strict):
    """The program's outcome, and for each backward whether it read something stale."""
    check, stale = Check(), []

    def after_event(event):
        if isinstance(event, BackwardEnd):
            stale.append(bool(event.stale_reads))

    def run():
        with check.recording(strict=strict, locates_non_finite=False, after_event=after_event):
            return program()

    with ThreadPoolExecutor(1) as pool:  # with pytest's frames on the stack, each search for a name would be slow
        outcome = pool.submit(run).result()
    result = check.result()
    assert result.internal_error is None, result.internal_error
    overwrites = [f for f in result.findings if f.rule in ("step-before-backward", "inplace-overwrite")]
    assert bool(overwrites) == any(stale)
    return outcome, stale.index(True) if any(stale) else None, overwrites


@each_part
def test_an_overwrite_is_reported_exactly_when_and_where_pytorch_raises(seeds):
    raised = 0
    for seed in seeds:
        program = Program(seed, silent=False)
        failed_at, message, state = program()
        _, reported_at, findings = watched(program, strict=False)
        assert reported_at == failed_at, seed
        assert not any(finding.silent for finding in findings), seed

        (watched_failed_at, watched_message, watched_state), _, _ = watched(program, strict=True)
        assert (watched_failed_at, watched_message) == (failed_at, message), seed
        assert state is None or all(map(torch.equal, state, watched_state)), seed
        raised += failed_at is not None
    assert 0.2 < raised / len(seeds) < 0.8


def gradients(program):
    seen = []
    program(lambda ps: seen.append(torch.cat([(p.detach() * 0 if p.grad is None else p.grad).flatten() for p in ps])))
    return seen


@each_part
def test_a_silent_overwrite_is_reported_exactly_when_and_where_the_gradient_is_wrong(seeds):
    wrong = 0
    for seed in seeds:
        program = Program(seed, silent=True)
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach().clone(), lambda copy: copy):
            reference = gradients(program)
        pairs = enumerate(zip(gradients(program), reference, strict=True))
        wrong_at = next((index for index, (ours, true) in pairs if not torch.allclose(ours, true, 1e-5, 1e-6)), None)

        (_, _, state), reported_at, findings = watched(program, strict=True)
        assert reported_at == wrong_at, seed
        assert all(finding.silent for finding in findings), seed
        assert all(map(torch.equal, state, program()[2])), seed
        wrong += wrong_at is not None
    assert wrong / len(seeds) == pytest.approx(0.5, abs=0.3)
