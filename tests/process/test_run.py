"""`graphcheck run`, as a user calls it."""

import os
import pty
import re
import signal
import subprocess
import sys
import textwrap
import time
from functools import partial
from pathlib import Path

import psutil
import pytest

from tests.forking import command_in_forks
from tests.support import PRELUDE, command

MODEL = """\
model = nn.Linear(2, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.1)
"""
CORRECT = f"""{MODEL}
def step():
    opt.zero_grad()
    model(torch.randn(3, 2)).sum().backward()
    opt.step()
"""
BUG = """\
hidden = model(torch.randn(3, 2)).exp()
hidden += 1
hidden.sum().backward()
"""


def program(*parts):
    return "".join(map(textwrap.dedent, parts))


def test_an_endless_loop_is_stopped_out_of_its_handlers_reach(project, graphcheck_run):
    rest = """
        import atexit
        atexit.register(print, "atexit")
        while True:
            try:
                step()
                print("stepped")
            except BaseException:
                print("handler")
    """
    project(program(CORRECT, rest))
    ran = graphcheck_run("--steps", "3", "train.py")
    assert (ran.status, ran.json["outcome"], ran.json["steps"]) == (0, "stopped", {"opt": 3})
    assert ran.out == "stepped\n" * 2
    assert "no findings in the first 3 steps" in ran.err


def test_a_lagging_optimizer_is_waited_for_and_one_that_never_steps_is_named(project, graphcheck_run):
    project(CORRECT + "late, never = (torch.optim.SGD([nn.Parameter(torch.ones(1))], lr=0.1) for _ in 'ab')\n"
            "for i in range(999):\n  step()\n  if i % 15 == 14: late.step()\n")  # fmt: skip
    ran = graphcheck_run("--steps", "2", "train.py")
    assert ran.json["steps"] == {"opt": 40, "late": 2}
    assert "never (0 steps) took too few steps" in ran.err


def test_a_graph_that_heads_for_the_limit_is_pointed_out_on_its_way(project, graphcheck_run):
    project("import time\nfrom graphcheck.agent.record.state import saved_index\nsaved_index.MAX_ALIVE = 1000\n"
            "y = torch.ones((), requires_grad=True)\n"
            "for n in range(1, 9999):\n  y = y.sin()\n  if n in (150, 900): time.sleep(1)\n  print(n)\n")  # fmt: skip
    ran = graphcheck_run("train.py")
    said = re.findall(r"growing at train.py:\d+: (\d+) saved tensors, of at most 1,000", ran.err)
    assert {102, 816} <= set(map(int, said)) <= {51, 102, 204, 408, 816}
    assert ran.status == 2 and "more than 1,000 saved tensors" in ran.err
    assert 1000 <= int(ran.out.split()[-1]) <= 1050


@pytest.mark.parametrize(("options", "backwards"), [((), 50), (("--steps", "3"), 3)])
def test_with_no_optimizer_backward_calls_are_counted(project, options, backwards):
    path = project("w = torch.ones(1, requires_grad=True)\nwhile True: (w * w).backward()")
    ran = command_in_forks(path, "run", *options)
    assert (ran.status, ran.json["backwards"]) == (0, backwards)


def test_the_script_gets_its_arguments_stdin_and_a_real_main(project, graphcheck_run):
    project("import sys\nprint(__name__, __file__, sys.argv, sys.path, input())\n" + CORRECT + "step()")
    arguments = ["train.py", "--steps", "1", "-m", "--help", "a b"]
    plain = subprocess.run([sys.executable, *arguments], input="typed\n", capture_output=True, text=True)
    ran = graphcheck_run(*arguments, input="typed\n")
    assert (ran.status, ran.out) == (0, plain.stdout)


def test_a_module_with_the_users_own_sitecustomize(project, graphcheck_run):
    project("", "package/__init__.py", prelude="")
    project(MODEL + BUG, "package/train.py")
    project("print('their sitecustomize')", "site/sitecustomize.py", prelude="")
    ran = graphcheck_run("-m", "package.train", env={**os.environ, "PYTHONPATH": "site"})
    assert ran.json["findings"][0]["blame"] == {"file": "package/train.py", "line": 5}
    assert ran.out.count("their sitecustomize") == 2  # the parent's and the script's


def test_a_shell_script(project, graphcheck_run):
    project(MODEL + BUG)
    project("#!/bin/sh\npython train.py\nrm -f train.py\n", "launch.sh", prelude="").chmod(0o755)
    ran = graphcheck_run("--exec", "./launch.sh")
    assert ran.rules == ["inplace-overwrite"]
    assert Path("train.py").exists() or "others not covered" in ran.err


def test_a_file_that_only_defines_its_step(project, graphcheck_run):
    project(CORRECT + "def needs(batch): pass\nif __name__ == '__main__': print('main')")
    ran = graphcheck_run("train.py")
    assert ran.status == 2
    assert "no backward was seen" in ran.err and "train.py:FUNCTION" in ran.err

    ran = graphcheck_run("train.py:step")
    assert (ran.status, ran.out, ran.json["steps"]) == (0, "", {"opt": 50})
    ran = graphcheck_run("train.py:needs")
    assert ran.status == 2 and "needs must be callable with no arguments" in ran.err


def test_fail_fast_stops_at_the_first_finding(project, graphcheck_run):
    project(CORRECT + "step()\n" + BUG + "print('went on')")
    ran = graphcheck_run("--fail-fast", "train.py")
    assert (ran.status, ran.out, ran.json["outcome"]) == (1, "", "stopped")


def test_with_real_files_a_conflict_raises_as_in_pytorch(project, graphcheck_run):
    project(MODEL + "open('log.txt', 'w').write('real')\n" + BUG + "open('went_on', 'w')")
    ran = graphcheck_run("--allow-writes", "train.py")
    assert (ran.status, ran.json["outcome"], ran.rules) == (1, "crashed", ["inplace-overwrite"])
    assert sorted(os.listdir()) == ["log.txt", "train.py"]


def test_a_dry_run_holds_writes_back_and_says_so(project, graphcheck_run):
    project("old", "last.pt", prelude="")
    rest = """
        step()
        torch.save(model, "last.pt")
        open("data/x", "w").close()
    """
    project(program("import helper\n", CORRECT, rest))
    project("", "helper.py")
    ran = graphcheck_run("--to-end", "--writable", "data", "train.py")
    assert (Path("last.pt").read_text(), os.listdir("data")) == ("old", ["x"])
    assert sorted(os.listdir()) == ["data", "helper.py", "last.pt", "train.py"]
    assert "will be discarded" in ran.err.splitlines()[0]
    assert "held back writes to last.pt" in ran.err


def test_a_crash_shows_the_users_traceback_without_our_frames(project, graphcheck_run):
    project(CORRECT + "step()\nF.mse_loss(torch.ones(2, 3), torch.ones(2, 4))")
    plain = subprocess.run([sys.executable, "-W", "ignore", "train.py"], capture_output=True, text=True)
    ran = graphcheck_run("train.py")
    assert (ran.status, ran.json["outcome"]) == (2, "crashed")
    assert plain.stderr in ran.err
    assert "train.py:10: UserWarning: Using a target size" in ran.err
    assert "could not check: the script crashed" in ran.err


@pytest.mark.parametrize(
    ("ending", "outcome"),
    [("1 / 0", "crashed"), ("import os\nos.kill(os.getpid(), 9)", "crashed"), ("import os\nos._exit(0)", "finished")],
)
def test_a_finding_survives_however_the_script_ends(project, graphcheck_run, ending, outcome):
    project(MODEL + BUG + ending)
    ran = graphcheck_run("train.py")
    assert (ran.status, ran.json["outcome"], ran.rules) == (1, outcome, ["inplace-overwrite"])


def test_a_timeout_is_never_called_clean(project, graphcheck_run):
    project(
        """
        import time
        time.sleep(600)
        """,
        prelude="",
    )
    ran = graphcheck_run("--timeout", "9", "train.py")
    assert (ran.status, ran.json["outcome"]) == (2, "timeout")
    assert "waiting for the first backward" in ran.err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["missing.py"], "no file named 'missing.py'"),
        (["broken.py"], "SyntaxError"),
        (["notes.ipynb"], "no file named"),
        (["."], "is a folder"),
        (["-m", "no_such_module"], "No module named no_such_module"),
        (["--exec", "no-such-command"], "no command named"),
        (["--steps", "0", "train.py"], "--steps"),
        (["--steps", "2", "--to-end", "train.py"], "not both"),
        (["--select", "step-before-backwards", "train.py"], "did you mean 'step-before-backward'"),
        (["--svg", "nowhere/graph.svg", "train.py"], "cannot write nowhere/graph.svg"),
        (["--sarif", "train.py", "train.py"], "will not write a report over"),
    ],
)
def test_bad_input_is_exit_2_with_its_cause(project, graphcheck_run, arguments, words):
    script = project("print('ran')", prelude="")
    project("def (", "broken.py", prelude="")
    ran = graphcheck_run(*arguments)
    assert (ran.status, ran.out, script.read_text()) == (2, "", "print('ran')")
    assert words in ran.err
    assert "graphcheck/" not in ran.err


def test_a_torch_that_lacks_what_we_need_is_refused(project, graphcheck_run):
    project(
        """
        import torch
        print('ran')
        """,
        prelude="",
    )
    damage = """
        import sys
        def remove_a_private_function(event, arguments):
            if event == "exec" and getattr(arguments[0], "co_filename", "").endswith("torch_api/internals.py"):
                vars(sys.modules["torch"]._C).pop("_current_autograd_node", None)
        sys.addaudithook(remove_a_private_function)
    """
    project(damage, "site/sitecustomize.py", prelude="")
    ran = graphcheck_run("train.py", env={**os.environ, "PYTHONPATH": "site"})
    assert (ran.status, ran.out) == (2, "")
    assert "torch._C._current_autograd_node is missing" in ran.err


@pytest.mark.parametrize(
    ("encoding", "head", "newline"), [("utf-8-sig", "#", "\r\n"), ("latin-1", "# coding: latin-1", "\n")]
)
def test_source_as_editors_save_it(project, graphcheck_run, encoding, head, newline):
    path = project("", "mes modèles/entraîner.py")
    # The blamed statement shares its line, so that its column comes after wide and escaped characters.
    body = "if True:\n\tété = model(torch.randn(3, 2)).exp(); '[/bold]\x1b[31m'; été += 1\n\tété.sum().backward()\n"
    path.write_text(f"{head}\n{PRELUDE}{MODEL}{body}", encoding=encoding, newline=newline)
    ran = graphcheck_run("mes modèles/entraîner.py")
    assert ran.json["findings"][0]["blame"] == {"file": "mes modèles/entraîner.py", "line": 6}
    shown = ran.err.splitlines()
    source = next(line for line in shown if line.startswith(" 6 |"))
    assert "'[/bold]\\x1b[31m'" in source and "\x1b" not in ran.err
    assert next(line for line in shown if "^" in line).index("^") == source.index("été += 1")


@pytest.mark.parametrize(("variables", "coloured"), [({}, True), ({"NO_COLOR": "1"}, False)])
def test_colour_on_a_terminal(project, variables, coloured):
    project("", prelude="")
    screen, terminal = pty.openpty()
    environment = {key: value for key, value in os.environ.items() if key != "NO_COLOR"}
    subprocess.run(command("run", "train.py"), stderr=terminal, env={**environment, "TERM": "xterm", **variables})
    assert (b"\x1b[" in os.read(screen, 4096)) == coloured
    os.close(screen)
    os.close(terminal)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_run_reports_what_it_saw_and_leaves_no_process(project, number):
    rest = """
        import subprocess, time
        subprocess.Popen(["sleep", "600"])
        next(workers := iter(torch.utils.data.DataLoader(range(9), num_workers=1)))
        try:
            print("ready")
            time.sleep(600)
        except BaseException:
            print("handler")
    """
    project(program(MODEL, BUG, rest))
    # A shell's background job inherits an ignored SIGINT, and would pass that on.
    heed_interrupts = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command("run", "train.py"), preexec_fn=heed_interrupts, **pipes) as run:
        assert run.stdout.readline() == "ready\n"
        tree = psutil.Process(run.pid).children(recursive=True)
        run.send_signal(number)
        out, err = run.communicate(timeout=60)
    assert len(tree) >= 3 and out == ""
    deadline = time.monotonic() + 30
    while any(map(is_alive, tree)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not any(map(is_alive, tree))
    if number != signal.SIGKILL:
        assert run.returncode == 1
        assert "error[inplace-overwrite]" in err and "interrupted" in err


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_run_that_was_cut_off_is_not_clean(project, tmp_path, number):
    rest = """
        import time
        step()
        print("ready")
        time.sleep(600)
    """
    project(program(CORRECT, rest))
    heed_interrupts = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command("run", "train.py"), preexec_fn=heed_interrupts, **pipes) as run:
        assert run.stdout.readline() == "ready\n"
        run.send_signal(number)
        assert run.stderr.read().endswith("could not check: interrupted after opt 1 step\n")
    assert run.returncode == 2


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_cuda_script_runs_on_the_cpu_and_compile_is_switched_off(project, graphcheck_run):
    project("""
        net = torch.compile(nn.Linear(2, 2).to("cuda:0"))
        assert list(net.state_dict()) == ["_orig_mod.weight", "_orig_mod.bias"]
        x = net(torch.randn(3, 2, device="cuda"))
        hidden = torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)).exp()
        hidden += torch.ones(2).cuda()
        hidden.sum().backward()
    """)
    ran = graphcheck_run("train.py", env={**os.environ, "CUDA_VISIBLE_DEVICES": ""})
    assert ran.rules == ["inplace-overwrite"], ran.err
    assert "ran on the CPU" in ran.err and "torch.compile was switched off" in ran.err


def test_a_best_state_that_was_moved_off_the_device_is_a_copy(project, graphcheck_run):
    project("""
        model = nn.Linear(4, 1).cuda()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        copied = {key: value.cpu() for key, value in model.state_dict().items()}
        shared = {key: value.to("cuda") for key, value in model.state_dict().items()}
        for x in torch.randn(3, 8, 4):
            optimizer.zero_grad()
            model(x.cuda()).square().mean().backward()
            optimizer.step()
        model.load_state_dict(copied)
        model.load_state_dict(shared)
    """)
    ran = graphcheck_run("train.py", env={**os.environ, "CUDA_VISIBLE_DEVICES": ""})
    assert [(finding["rule"], finding["blame"]["line"]) for finding in ran.json["findings"]] == [("self-copy", 12)]


@pytest.mark.parametrize("arguments", [["--help"], ["run", "--help"], ["explain", "freed-graph"], ["run", "train.py"]])
def test_the_parent_never_imports_torch(project, arguments):
    project("", prelude="")
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *command(*arguments)[1:]], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "click" in imported and "torch" not in imported


def test_the_command_reads_the_table_beside_the_script(project, graphcheck_run):
    project("torch.ones(3, requires_grad=True).exp().add_(1).sum().backward()", "app/train.py")
    project('[tool.graphcheck]\nignore = ["inplace-overwrite"]', "app/pyproject.toml", prelude="")
    ran = graphcheck_run("app/train.py")
    assert (ran.status, ran.json["findings"], ran.json["suppressed"]) == (0, [], 1)


def test_a_warning_from_before_torch_and_a_signal_without_a_name(project, graphcheck_run):
    project(
        """
        import os
        open('log', 'wb', buffering=1)
        os.kill(os.getpid(), 35)
        """,
        prelude="",
    )
    ran = graphcheck_run("train.py")
    assert "train.py:3: RuntimeWarning" in ran.err
    assert "the script was killed by signal 35" in ran.err


def test_a_package_that_is_missing_is_not_put_down_to_protection(project, graphcheck_run, tmp_path):
    project(
        f"""
        import os
        os.makedirs('{tmp_path}/cache')
        import not_installed
        """,
        prelude="",
    )
    ran = graphcheck_run("train.py")
    assert "No module named 'not_installed'" in ran.err and "--writable" not in ran.err
