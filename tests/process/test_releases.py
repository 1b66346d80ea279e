"""What was written against a release, or stored with one, still works. tests/released has a record of each."""

import json
from pathlib import Path

import pytest

from tests.released import record

RELEASES = {path.stem: json.loads(path.read_text()) for path in Path(record.__file__).parent.glob("*.json")}


def cut_to(released, today):
    """Today's value without the fields that have been added since."""
    if isinstance(released, dict) and isinstance(today, dict):
        return {key: cut_to(value, today[key]) for key, value in released.items() if key in today}
    if isinstance(released, list) and isinstance(today, list) and len(released) == len(today):
        return list(map(cut_to, released, today))
    return today


def test_the_first_release_is_on_record():
    surface = RELEASES["604ff1b"]["surface"]
    assert "--allow-changed" in surface["flags"]["fix"]
    assert "step-before-backward" in surface["rules"]


def test_flags_rules_and_functions_stay():
    today = record.surface()
    for release in RELEASES.values():
        assert cut_to(release["surface"], today) == release["surface"]


@pytest.mark.parametrize("run", record.RUNS)
def test_configuration_and_comments_give_the_same_status_and_json(run):
    today = record.report(*record.RUNS[run])
    for release in RELEASES.values():
        assert cut_to(release[run], today) == release[run]
