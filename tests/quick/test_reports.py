"""What every report relies on: its findings survive a fault of ours, and its file is written cleanly."""

import errno
import pickle
from dataclasses import replace
from pathlib import Path

import pytest

from graphcheck.base import output_file
from graphcheck.base.errors import GraphcheckError
from graphcheck.base.events import RankState
from graphcheck.lint import merging, rules


def test_a_rule_that_fails_between_ranks_costs_no_other_finding(check, monkeypatch):
    def fail(ranks, found):
        raise KeyError("ours")

    result = check(rules.rule_named("gradient-reused").example("bad")).result
    monkeypatch.setitem(rules.all_rules(), "ranks-diverge", replace(rules.rule_named("ranks-diverge"), compare=fail))
    merged = merging.of_ranks([pickle.dumps((0, result))], [RankState(0, 1, {}, None, None, "finished")])
    assert [finding.rule for finding in merged.findings] == ["gradient-reused"]
    assert "KeyError: 'ours'" in merged.internal_error


def test_a_full_disk_leaves_the_old_report_and_no_draft(tmp_path, monkeypatch):
    def write_half(path, text, **options):
        path.write_bytes(text[:1].encode())
        raise OSError(errno.ENOSPC, "No space left on device")

    report = tmp_path / "report.json"
    report.write_text("old")
    monkeypatch.setattr(Path, "write_text", write_half)
    with pytest.raises(GraphcheckError, match="No space left"):
        output_file.write(report, "new")
    assert list(tmp_path.iterdir()) == [report] and report.read_text() == "old"


def test_one_cause_with_two_steps_counts_no_backward_calls(check):
    observed = check("""
        model = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        def clear_and_backward():
            optimizer.zero_grad()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            model(torch.randn(8, 4)).square().mean().backward()
        for _ in range(3):
            clear_and_backward()
            optimizer.step()
            clear_and_backward()
            optimizer.step()
    """)
    assert observed.rules == ["misplaced-clip"] * 2
    assert "applies unclipped gradient (and 1 more like it)" in observed.text
