"""The work of the pytest plugin. Until a test asks for it or fails in PyTorch, it imports and changes nothing."""

from __future__ import annotations

import re
import sys
from collections.abc import Generator
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from graphcheck.api.functions import LiveReport
    from graphcheck.lint.findings import Result
    from graphcheck.lint.selection import Selection

_REPORT = pytest.StashKey["LiveReport"]()
_WATCH = pytest.StashKey[ExitStack]()  # open while the test runs
_JUDGES_ITSELF = pytest.StashKey[bool]()
_LOGGED = re.compile(r"\bgraphcheck: (.* (?:too few to check|never ran).*)")


@pytest.fixture(name="graphcheck")
def graphcheck_fixture(request: pytest.FixtureRequest) -> LiveReport:
    """What graphcheck has seen of this test so far. The test judges the findings itself, unless it is marked too."""
    request.node.stash[_JUDGES_ITSELF] = True
    return _watched(request.node) if _WATCH in request.node.stash else _report_of(request.node)


def _watched(item: pytest.Item) -> LiveReport:
    """Starts the watch of a running test, if it has none yet."""
    from graphcheck.api.functions import watching

    report = _report_of(item)
    if not report._has_begun:
        item.stash[_WATCH].enter_context(watching(report))
    return report


def _report_of(item: pytest.Item) -> LiveReport:
    from graphcheck.api.functions import LiveReport
    from graphcheck.base.errors import GraphcheckError
    from graphcheck.lint.selection import Selection

    if _REPORT not in item.stash:
        marker = item.get_closest_marker("graphcheck")
        options = dict(marker.kwargs) if marker else {}
        options.pop("baseline", None)
        if marker and (marker.args or set(options) - {"select", "ignore"}):
            pytest.fail("the graphcheck marker takes only select=, ignore= and baseline=", pytrace=False)
        try:
            item.stash[_REPORT] = LiveReport(Selection.load(item.path.parent, **options))
        except GraphcheckError as error:
            raise pytest.fail.Exception(f"graphcheck: {error}", pytrace=False) from None
    return item.stash[_REPORT]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    marked = item.get_closest_marker("graphcheck") is not None
    is_asked = marked or _REPORT in item.stash or item.config.getoption("graphcheck")
    try:
        with item.stash.setdefault(_WATCH, ExitStack()):
            report = _watched(item) if is_asked else None
            yield
    finally:
        del item.stash[_WATCH]
        if _REPORT in item.stash:
            del item.stash[_REPORT]  # items live until the session ends
    if report and (marked or not item.stash.get(_JUDGES_ITSELF, False)):
        _judge(item, report, marked=marked)


def _judge(item: pytest.Item, report: LiveReport, *, marked: bool) -> None:
    __tracebackhide__ = True
    from graphcheck.api.functions import log_unseen
    from graphcheck.report import terminal

    result = report._result()
    # The test has passed, so it expected any error that PyTorch raised.
    unexpected = tuple(finding for finding in result.findings if finding.silent)
    expected_error = len(unexpected) < len(result.findings) or report._check.analysis.history.has_torch_error
    result = replace(result, findings=unexpected, subject="test")
    result = _with_baseline(item, result, report._selection)
    if result.status == 1 or (marked and result.status == 2 and not expected_error):
        pytest.fail(terminal.plain(terminal.report(result)), pytrace=False)
    log_unseen(result)


def _with_baseline(item: pytest.Item, result: Result, selection: Selection) -> Result:
    from graphcheck.base.errors import GraphcheckError
    from graphcheck.lint import baseline_check
    from graphcheck.lint.baseline import Baseline, check_replaceable

    marker = item.get_closest_marker("graphcheck")
    if not (name := marker and marker.kwargs.get("baseline")):
        return result
    path = item.path.parent / name
    try:
        if item.config.getoption("graphcheck_update"):
            check_replaceable(path)
            result = baseline_check.updated(result, path)
        return baseline_check.compared(result, Baseline.read(path), selection)
    except GraphcheckError as error:
        raise pytest.fail.Exception(f"graphcheck: {error}", pytrace=False) from None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(call: pytest.CallInfo[None]) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if report.failed and call.excinfo and "torch" in sys.modules and hasattr(report.longrepr, "addsection"):
        from graphcheck.base import torch_messages

        if torch_messages.explicable(call.excinfo.value) and (text := _post_mortem(call.excinfo.value)):
            report.longrepr.addsection("graphcheck", text)  # type: ignore[union-attr]
    return report


def _post_mortem(error: BaseException) -> str | None:
    from graphcheck.api.functions import explained
    from graphcheck.base import debug
    from graphcheck.report import error_notes, terminal

    if error_notes.is_explained(error):
        return None
    try:
        return terminal.plain(terminal.report(explained(error, "`pytest --graphcheck`")))
    except Exception as internal_error:  # it would end the whole session, which has not even asked for us
        debug.swallowed(internal_error, "a post-mortem failed")
        return None


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    """What passing tests did not show. It is taken from their logs, which also come back from other processes."""
    tests: dict[str, list[str]] = {}
    for report in terminalreporter.stats.get("passed", ()):
        for line in getattr(report, "caplog", "").splitlines():
            if logged := _LOGGED.search(line):
                tests.setdefault(logged[1], []).append(report.nodeid)
    if tests:
        terminalreporter.section("not seen by graphcheck")
    for text, names in tests.items():
        terminalreporter.line(f"{names[0]}{f' and {len(names) - 1} more' if names[1:] else ''}: {text}")
