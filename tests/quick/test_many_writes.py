"""Loops that save and write one storage again and again: what is found, and how the work grows."""

import sys

import pytest

from graphcheck.agent.check import Check
from graphcheck.base.events import PACKAGE_FOLDER
from tests import patterns
from tests.support import hide_tests, in_fork

FILL = """
    cell = nn.Linear(4, 4)
    optimizer = torch.optim.SGD(cell.parameters(), lr=0.1)
    for _ in range(2):
        buffer = torch.ones({shape})
        loss = 0
        for i in range(30):
            output = cell(buffer[{saved}]).tanh()
            buffer.data[{written}] = output.detach()  # fill
            loss = loss + output.sum()
        {then}
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
"""
ROWS = {"shape": "31, 4", "saved": "i", "written": "i + 1"}
COLUMNS = {"shape": "2, 31, 4", "saved": ":, i", "written": ":, i + 1"}
RECURRENCE = """
    weight = nn.Parameter(torch.rand(4))
    optimizer = torch.optim.SGD([weight], lr=0.1)
    state = torch.ones(4, requires_grad=True)
    for i in range(30):
        state = (state * weight).tanh()
        {write}  # loop
    {then}
    state.sum().backward()
"""
HARMLESS = ["weight.data.clamp_(-9, 9)", "weight.data = weight.data.clamp(-9, 9)", "weight.data *= 1"]


@pytest.mark.parametrize("layout", [ROWS, COLUMNS])
def test_filling_a_buffer_beside_what_is_saved_is_clean(check, layout):
    check(FILL.format(**layout, then="")).assert_clean()


@pytest.mark.parametrize("layout", [ROWS, COLUMNS])
@pytest.mark.parametrize("write", ["buffer.data[{first}] = 5", "buffer[{first}] = 5"])
def test_a_write_after_the_loop_is_blamed_and_not_the_loop(check, layout, write):
    run = check(FILL.format(**layout, then=write.format(first=layout["saved"].replace("i", "0")) + "  # blame"))
    assert run.only("inplace-overwrite").blame.line == run.marked("blame")


@pytest.mark.parametrize("layout", [ROWS, COLUMNS])
def test_a_ring_buffer_that_comes_round_is_blamed(check, layout):
    ring = {
        key: text.replace("i + 1", "(i + 1) % 20").replace("i", "i % 20" if key == "saved" else "i")
        for key, text in layout.items()
    }
    run = check(FILL.format(**ring, then=""))
    assert run.only("inplace-overwrite").blame.line == run.marked("fill")


@pytest.mark.parametrize("write", HARMLESS)
def test_writes_that_keep_the_values_are_clean_and_hide_no_later_step(check, write):
    check(RECURRENCE.format(write=write, then="")).assert_clean()
    run = check(RECURRENCE.format(write=write, then="weight.grad = torch.ones(4); optimizer.step()  # blame"))
    assert run.only("step-before-backward").blame.line == run.marked("blame")


@pytest.mark.parametrize("write", ["weight.data.add_(i == 25)", "weight.data = weight.data + (i == 25)"])
def test_a_line_that_does_harm_only_late_is_blamed_for_all_of_it(check, write):
    run = check(RECURRENCE.format(write=write, then="weight.data.mul_(1)"))
    assert run.only("inplace-overwrite").blame.line == run.marked("loop")


def test_values_that_the_loop_restores_are_blamed_on_the_next_write(check):
    write = "weight.data.neg_(); weight.data.neg_()"
    run = check(RECURRENCE.format(write=write, then="weight.data.add_(1)  # blame"))
    assert run.only("inplace-overwrite").blame.line == run.marked("blame")


def calls_of_ours(pattern, size):
    calls = 0

    def count(frame, event, _):
        nonlocal calls
        calls += event == "call" and frame.f_code.co_filename.startswith(PACKAGE_FOLDER)

    check = Check()
    with check.recording(strict=False, locates_non_finite=True, measures=True, reruns=True, vital_steps=1):
        sys.setprofile(count)
        pattern(size)
        sys.setprofile(None)
    assert check.result().internal_error is None
    return calls


@pytest.mark.slow
@pytest.mark.parametrize("pattern", patterns.SIZES)
def test_the_number_of_calls_grows_as_the_work_does(pattern):
    def work():
        hide_tests()
        patterns.STEPS = 1
        return [calls_of_ours(pattern, times * patterns.SIZES[pattern]) for times in (1, 4)]

    small, large = in_fork(work)
    assert large < 5 * small
