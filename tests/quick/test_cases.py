"""The labelled programs, through the real recorder, as far as a dry run would go."""

from graphcheck.report.json import document
from tests import cases
from tests.cases import assert_diagnosed, each
from tests.support import observe_here

HERE = [case for case in cases.without_jumps() if not cases.needs_own_process(case)]


@each([case for case in HERE if not case.is_clean])
def test_a_bug_gets_its_rule_lines_and_names(case, project):
    assert_diagnosed(case, document(observe_here(project(case.source, prelude=""), steps=6).result))


@each([case for case in HERE if case.is_clean])
def test_a_correct_program_that_is_cut_short_raises_no_alarm(case, project):
    report = document(observe_here(project(case.source, prelude=""), steps=2).result)
    assert report["backwards"] and not case.alarms(report)
