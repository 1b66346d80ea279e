"""The options of a command, checked and turned into a launch and into reports."""

from __future__ import annotations

import json
import shlex
import sys
import time
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from graphcheck.base import output_file
from graphcheck.base.errors import GraphcheckError
from graphcheck.base.settings import DEFAULT_STEPS, MOST_STEPS, Settings
from graphcheck.cli import report_files
from graphcheck.cli.progress import ProgressMessages, end_line, say
from graphcheck.lint import baseline_check
from graphcheck.lint.baseline import Baseline, check_replaceable
from graphcheck.lint.findings import Ending, Result
from graphcheck.lint.selection import Selection
from graphcheck.report import json as json_report
from graphcheck.report import terminal
from graphcheck.runner import fork_server, interpreter, later_phases, no_weights
from graphcheck.runner.dry_run import dry_run
from graphcheck.runner.process import DEFAULT_TIMEOUT, Launch
from graphcheck.runner.target import Target


@dataclass(frozen=True, kw_only=True)
class Job:
    """The options that all commands share: what to run, and which reports to write. Making one checks them."""

    words: tuple[str, ...]
    module: bool
    launcher: bool
    python: str | None
    select: tuple[str, ...]
    ignore: tuple[str, ...]
    json: Path | None
    sarif: Path | None
    svg: Path | None
    html: Path | None = None
    graph: Literal["modules", "ops"] = "modules"

    def __post_init__(self) -> None:
        if self.module and self.launcher:
            raise GraphcheckError("give -m or --exec, not both")
        if len({path.resolve() for path in self._reports}) < len(self._reports):
            raise GraphcheckError("--json, --sarif, --svg and --html each need a file of their own")
        for path in self._reports:
            report_files.check_writable(path, self.target)

    @property
    def _reports(self) -> list[Path]:
        return [path for path in (self.json, self.sarif, self.svg, self.html) if path]

    @cached_property
    def target(self) -> Target:
        choose = interpreter.for_command if self.launcher else interpreter.for_script
        python = interpreter.named(self.python) if self.python else choose()
        make = Target.of_module if self.module else Target.of_command if self.launcher else Target.of_script
        return make(self.words, python)

    @cached_property
    def selection(self) -> Selection:
        return Selection.load(self.target.folder, self.select or None, self.ignore or None)

    def write_files(self, result: Result, **extra: Any) -> None:
        """`extra` goes into the JSON report."""
        if self.json:
            output_file.write(self.json, json.dumps(json_report.document(result) | extra, indent=2) + "\n")
        if self.sarif:
            from graphcheck.report import sarif

            output_file.write(self.sarif, json.dumps(sarif.document(result), indent=2) + "\n")
        if self.svg:
            from graphcheck.report import picture

            output_file.write(self.svg, picture.render(result, self.graph))
        if self.html:
            from graphcheck.report import page

            output_file.write(self.html, page.render(result, shlex.join(self.words)))


@dataclass(frozen=True, kw_only=True)
class Request(Job):
    """The options of `run` or `fix`, and the dry run that they ask for."""

    steps: int | None
    to_end: bool
    no_jump: bool
    strict: bool
    fail_fast: bool
    timeout: float | None
    allow_writes: bool
    allow_network: bool
    writable: tuple[Path, ...]
    compile: bool
    verbose: bool
    baseline: Path | None
    update_baseline: bool
    no_weights: bool = False
    overfit: bool = False

    def __post_init__(self) -> None:
        if self.to_end and self.steps:
            raise GraphcheckError("give --steps or --to-end, not both")
        if self.to_end and self.target.function:
            raise GraphcheckError("SCRIPT:FUNCTION is called in a loop that has no end; give --steps, not --to-end")
        if self.no_weights and self.overfit:
            raise GraphcheckError("give --no-weights or --overfit, not both")
        if self.no_weights and self.compile:
            raise GraphcheckError("give --no-weights or --compile, not both")
        if self.no_weights and self.allow_writes:
            raise GraphcheckError("with --allow-writes, --no-weights would save empty checkpoints over your own")
        super().__post_init__()
        path = self._baseline_path
        if path is None:
            if self.update_baseline:
                raise GraphcheckError("--update-baseline needs --baseline FILE, or baseline in [tool.graphcheck]")
        elif any(path.resolve() == report.resolve() for report in self._reports):
            raise GraphcheckError("the baseline needs a file of its own")
        elif self.update_baseline:
            report_files.check_writable(path, self.target)
            check_replaceable(path)
        else:
            _ = self._stored_baseline  # a broken one is refused before the script starts

    @property
    def _baseline_path(self) -> Path | None:
        return self.baseline or self.selection.baseline

    @cached_property
    def _stored_baseline(self) -> Baseline:
        """Under --update-baseline, it is first asked for once the file has been written."""
        assert self._baseline_path is not None
        return Baseline.read(self._baseline_path)

    def wanted(self, result: Result) -> Result:
        """Without the findings that the user has ignored or accepted."""
        result = self.selection.apply(result)
        return baseline_check.without_accepted(result, self._stored_baseline) if self._baseline_path else result

    def _with_baseline(self, result: Result) -> Result:
        path = self._baseline_path
        if path is None:
            return result
        if self.update_baseline:
            try:
                result = baseline_check.updated(result, path)
            except GraphcheckError:
                terminal.write(terminal.report(result), sys.stderr)
                raise
        return baseline_check.compared(result, self._stored_baseline, self.selection)

    @cached_property
    def launch(self) -> Launch:
        settings = Settings(
            steps=None if self.to_end else self.steps or DEFAULT_STEPS,
            takes_extra_steps=not (self.steps or self.to_end or self.no_weights or self.allow_writes or self.writable),
            has_baseline=bool(self._baseline_path),
            fail_fast=self.fail_fast and not self._baseline_path,  # it would stop at an accepted finding
            raises=self.allow_writes,
            compile=self.compile,
            no_weights=self.no_weights,
            may_jump=not (self.no_jump or self.allow_writes or self.to_end),
            select=sorted(self.selection.select or ()) or None,
            ignore=sorted(self.selection.ignore),
            draws_graphs=bool(self.html) or (bool(self.svg) and self.graph == "ops"),
            has_real_files=self.allow_writes or bool(self.writable),
        )
        launch = Launch(
            command=self.target.command,
            python=self.target.python,
            subject="notebook" if self.target.is_notebook else "script",
            calls_in_loop=bool(self.target.function),
            settings=settings,
            timeout=self.timeout or (None if self.to_end else DEFAULT_TIMEOUT),
            protect=not self.allow_writes,
            allows_network=self.allow_network,
            writable=[folder.resolve() for folder in self.writable],
            projects=[Path(), self.target.folder],
            while_waiting=ProgressMessages(trains_for_long=self.to_end),
        )
        return launch.without_real_files() if self.no_weights else launch

    def _is_worth_a_fork_server(self, for_repair: bool) -> bool:
        if self.no_weights or self.compile or not fork_server.can_serve(self.target):
            return False
        return for_repair or (self.launch.settings.may_jump and later_phases.are_likely_in(self.target.script))

    def diagnose(self, *, for_repair: bool = False) -> tuple[Result, Launch]:
        """Gives the result, and a launch that goes the same way again."""
        launch = self.launch
        if self.to_end and launch.protect:
            say(
                "this is a dry run: checkpoints and all else that it writes will be "
                "discarded (--allow-writes keeps them)"
            )
        if self._is_worth_a_fork_server(for_repair):
            launch = replace(launch, fork_server=fork_server.ForkServer(self.target))
        started = time.monotonic()
        result = dry_run(launch)
        if result.ending is not Ending.FINISHED:
            end_line()
        if launch.settings.takes_extra_steps:  # every further run goes as far as this one has
            steps = max(min(result.steps.values(), default=result.backwards), DEFAULT_STEPS)
            launch = replace(
                launch, settings=replace(launch.settings, steps=min(steps, MOST_STEPS), takes_extra_steps=False)
            )
        # A repair is proved in one run, which therefore has to hold all the first steps too.
        if second := later_phases.launch_after(result, launch, repeats_first=for_repair):
            second = replace(second, while_waiting=ProgressMessages(is_fast_forwarding=True))
            result, went_further = later_phases.run_after(result, time.monotonic() - started, second)
            launch = went_further or launch
        if self.no_weights:
            result = no_weights.qualified(result)
            if self.writable:
                remark = "the --writable folders were held back too, as what this run saves has no values"
                result = replace(result, remarks=(*result.remarks, remark))
        result = self.selection.apply(replace(result.with_unreached(), must_reach_all=self.strict))
        result = self._with_baseline(result)
        if (
            not result.backwards
            and result.ending is Ending.FINISHED
            and self.target.script
            and not self.target.function
        ):
            hint = f"if the file only defines its training step, name it: graphcheck run {self.target.script}:FUNCTION"
            result = replace(result, remarks=(*result.remarks, hint))
        return result, launch
