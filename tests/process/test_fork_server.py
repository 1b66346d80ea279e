"""Further runs are forks of a process that has imported torch, where the script cannot tell the difference."""

import os
import subprocess
import sys
import textwrap
import venv
from pathlib import Path

import psutil
import pytest
import torch

from graphcheck.runner import gpu
from tests.support import command

pytestmark = pytest.mark.skipif(sys.platform != "linux" or gpu.is_present(), reason="no fork server is used here")

START = """
import os, sys
print("forked:", "torch" in sys.modules)
main = sorted(globals()), sys.modules[__name__].__dict__ is globals(), __name__, __file__
print("sees:", main, sys.argv, sys.path, os.getcwd(), os.environ.get("PYTHONPATH"))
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


def test_the_server_leaves_out_a_project_that_is_installed_for_editing(project, tmp_path):
    project("open('log.txt', 'w').close()", "cuda.py", prelude="")  # torch tries to import it
    project(START + TRAINING.format(first_fault=500), prelude="")
    venv.create(tmp_path / "venv")
    (packages,) = (tmp_path / "venv").glob("lib/*/site-packages")
    for installed in Path(torch.__file__).parents[1].iterdir():
        (packages / installed.name).symlink_to(installed)
    (packages / "project.pth").write_text(os.getcwd())
    words = [tmp_path / "venv/bin/python", *command("run", "train.py")[1:]]
    settings = {"GRAPHCHECK_DEBUG": "1", "LD_LIBRARY_PATH": f"{sys.prefix}/lib"}  # conda's torch has libraries there
    done = subprocess.run(words, env=os.environ | settings, capture_output=True, text=True)
    assert "forked: True" in done.stderr and "error[inplace-overwrite]" in done.stderr, done.stderr
    assert not os.path.exists("log.txt")


def test_the_reference_also_patches_what_the_server_has_imported_by_name(project):
    source = """
        from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
        class Block(nn.Linear):
            def forward(self, x):
                return (super().forward(x) * scale).tanh()
        scale = torch.ones(3)
        net = checkpoint_wrapper(Block(3, 3))
        opt = torch.optim.SGD(net.parameters(), 0.1)
        for step in range(4):
            loss = net(torch.randn(4, 3)).square().mean()
            scale.mul_(1.5)
            opt.zero_grad()
            loss.backward()
            opt.step()
    """
    path = project(source)
    done = subprocess.run(command("fix", "--apply", "train.py"), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert path.read_text().index("loss.backward()") < path.read_text().index("scale.mul_(1.5)")


def test_a_spawned_worker_can_return_a_class_of_the_scripts(project):
    source = """
        import torch
        class Batch(list): pass
        if __name__ == "__main__":
            net = torch.nn.Linear(3, 3)
            opt = torch.optim.SGD(net.parameters(), 0.1)
            options = {"num_workers": 1, "collate_fn": Batch, "multiprocessing_context": "spawn"}
            batch, = torch.utils.data.DataLoader([[1.0, 2.0, 3.0]], **options)
            for step in range(1000):
                hidden = net(torch.tensor(batch)).tanh()
                if step >= 500:
                    hidden += 1
                opt.zero_grad()
                hidden.square().mean().backward()
                opt.step()
    """
    project(START + textwrap.dedent(source), prelude="")
    (forked,), _ = told(["forked: "], "run", "train.py")
    assert "True" in forked
