"""Further runs are forks of a process that has imported torch, where the script cannot tell the difference."""

import os
import subprocess
import sys

import psutil
import pytest

from graphcheck.runner import gpu
from tests.support import command

pytestmark = pytest.mark.skipif(sys.platform != "linux" or gpu.is_present(), reason="no fork server is used here")

START = """
import os, sys
print("forked:", "torch" in sys.modules)
print("sees:", __name__, __file__, sys.argv[1:], sys.path, os.getcwd(), os.environ.get("PYTHONPATH"))
"""
TRAINING = """
import torch
net = torch.nn.Linear(3, 3)
opt = torch.optim.SGD(net.parameters(), 0.1)
for step in range(1000):
    hidden = net(torch.randn(4, 3)).tanh()
    if step >= {first_fault}:
        hidden += 1
    opt.zero_grad()
    hidden.square().mean().backward()
    opt.step()
"""
NATIVE_WRITE = """
import ctypes
assert ctypes.CDLL(None).creat(b"checkpoint.pt", 0o600) >= 0 and os.path.getsize("checkpoint.pt") == 0
"""


def told(words, *arguments, **variables):
    """What each run has printed after each of these words. The output of further runs shows only when debugging."""
    environment = os.environ | {"GRAPHCHECK_DEBUG": "1", "PYTHONUNBUFFERED": ""} | variables
    done = subprocess.run(command(*arguments), env=environment, capture_output=True, text=True)
    assert done.returncode == 1 and "error[inplace-overwrite]" in done.stderr, done.stderr
    lines = (done.stdout + done.stderr).splitlines()
    return [[line.removeprefix(each) for line in lines if line.startswith(each)] for each in words], done.stderr


def test_the_runs_of_a_proof_are_forks_that_see_the_same_and_are_protected(project, tmp_path):
    checkpoint = project("weights", "checkpoint.pt", prelude="")
    project(START + NATIVE_WRITE + TRAINING.format(first_fault=0), prelude="")
    (forked, sees), report = told(["forked: ", "sees: "], "fix", "train.py", "--lr", "1", PYTHONPATH=str(tmp_path))
    assert "repair[exact]" in report
    assert forked == ["False", "True", "True", "True"]
    assert len(set(sees)) == 1
    assert checkpoint.read_text() == "weights"
    left = [each for each in psutil.process_iter(["cwd"]) if each.info["cwd"] == os.getcwd()]
    assert [each.pid for each in left] == [os.getpid()]


@pytest.mark.parametrize(
    ("first", "is_forked"),
    [("import numpy", True), ("os.environ['OMP_NUM_THREADS'] = '2'", False), ("import psutil", False)],
    ids=["numpy", "variable", "library"],
)
def test_what_comes_before_torch_decides_whether_a_later_phase_is_run_in_a_fork(project, first, is_forked):
    project(START + first + TRAINING.format(first_fault=500), prelude="")
    (forked,), _ = told(["forked: "], "run", "train.py")
    assert forked == ["False", str(is_forked)]


def test_a_file_that_hides_a_module_of_torchs_never_runs_unprotected(project):
    project("open('log.txt', 'w').close()\nclass Stats: pass", "pstats.py", prelude="")
    project(START + TRAINING.format(first_fault=500), prelude="")
    (forked,), _ = told(["forked: "], "run", "train.py", PYTHONPATH=os.getcwd())
    assert forked == ["False", "False"]
    assert not os.path.exists("log.txt")
