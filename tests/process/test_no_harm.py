"""A correct program does not crash, and loses no exception, because we are there."""

import textwrap

import pytest

import graphcheck
from graphcheck.lint import rules
from graphcheck.lint.analysis.grad_history import GradHistory
from tests.support import execute, in_fork, run_plainly

TRAINING = """
net = nn.Sequential(*[nn.Linear(4, 4) for _ in range(12)])
opt = torch.optim.SGD(net.parameters(), lr=0.01)
"""


@pytest.mark.parametrize(
    ("work", "clear"),
    [
        ("window.clamp_(-1, 1)", "opt.zero_grad()"),
        ("window.zero_()", "net.zero_grad()"),
        ("own(window).sum().backward()", "opt.zero_grad()"),
    ],
)
def test_another_thread_works_while_gradients_are_cleared(check, work, clear):
    observed = check(f"""
        import sys, threading
        sys.setswitchinterval(1e-5)
        net, own = nn.Sequential(*[nn.Linear(4, 4) for _ in range(30)]), nn.Linear(4, 1)
        opt, done = torch.optim.SGD(net.parameters(), lr=0.01), threading.Event()
        own_opt = torch.optim.SGD(own.parameters(), lr=0.01)
        own_opt.step()
        def background(window=torch.ones(4)):
            while not done.is_set():
                {work}
        (thread := threading.Thread(target=background)).start()
        for _ in range(25):
            net(torch.randn(3, 4)).sum().backward()
            opt.step()
            {clear}
        done.set()
        thread.join()
    """, locate=False)  # fmt: skip
    observed.assert_clean()


def test_a_gradient_edited_in_another_thread_is_still_seen(check):
    observed = check(TRAINING + textwrap.dedent("""
        from concurrent.futures import ThreadPoolExecutor
        def wipe():
            for p in net.parameters():
                p.grad.zero_()  # blame
        for _ in range(3):
            net(torch.randn(3, 4)).sum().backward()
            with ThreadPoolExecutor(1) as pool:
                pool.submit(wipe).result()
            opt.step()
    """))  # fmt: skip
    assert observed.only("gradient-discarded").blame.line == observed.marked("blame")


DEEP = {
    "a chain": """
        for _ in range(N):
            state = state * weight
    """,
    "ops of several nodes": """
        for _ in range(N // 4):
            state = F.linear(state[None, None], weight[None])[0, 0]
    """,
    "a sum of far-apart terms": """
        for _ in range(N):
            state = state + weight
            for _ in range(_ % 2):
                weight.exp()
    """,
    "a loop in TorchScript": """
        state = torch.jit.CompilationUnit(LOOP).loop(state, weight, N)
    """,
    "a cell in TorchScript": """
        loop = torch.jit.CompilationUnit(LOOP).loop
        for _ in range(N // 8):
            state = loop(state, weight, 8)
            state.sum()
    """,
}


@pytest.mark.parametrize("name", DEEP)
def test_a_deep_graph_is_freed(check, name):
    """On a small stack, so that a few thousand ops overflow it as surely as a hundred thousand would the usual one."""
    program = """
import threading
N, LOOP = 12_000, "def loop(x, w, n: int):\\n  for _ in range(n):\\n    x = x * w\\n  return x\\n"
def train():
    torch._C._set_graph_executor_optimize(False)
    weight, state = nn.Parameter(torch.ones(1)), torch.ones(1)
{}
    state.sum().backward()
    del state
    print("freed")
threading.stack_size(1 << 20)
(thread := threading.Thread(target=train)).start()
thread.join()
"""
    observed = check(program.format(textwrap.indent(textwrap.dedent(DEEP[name]), "    ")), locate=False)
    observed.assert_clean()
    assert observed.printed == "freed\n"


SIGNALS = """
import random, signal, sys
class Timeout({base}):
    pass
raised = caught = 0
def handler(*_):
    global raised
    raised += 1
    raise Timeout
{install}
rng = random.Random(0)
for attempt in range(150):
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, rng.uniform(0.0001, 0.005))
        while raised == attempt:
            opt.zero_grad()
            out = net(torch.from_numpy(np.ones((3, 4), "f"))).relu_().detach()
            F.mse_loss(out + net[0].bias, torch.ones(3, 4)).backward()
            net(torch.ones(4)).sum().backward()
            opt.step()
        torch.ones(1) + 1
    except Timeout:
        caught += 1
    torch.set_grad_enabled(True)
print(raised, caught, signal.getsignal(signal.SIGVTALRM) is handler, sys.getprofile())
hidden = net(torch.ones(4)).exp()
hidden += 1  # blame
hidden.sum().backward()
"""


@pytest.mark.parametrize("base", ["Exception", "RuntimeError", "BaseException"])
def test_an_exception_from_a_signal_handler_reaches_the_script(check, base):
    observed = check(
        TRAINING + SIGNALS.format(base=base, install="signal.signal(signal.SIGVTALRM, handler)"), on_main_thread=True
    )
    assert observed.printed == "150 150 True None\n", observed.error
    # And we still see everything afterwards.
    assert [f.blame.line for f in observed.findings if f.rule == "inplace-overwrite"] == [observed.marked("blame")]


def test_what_a_handler_does_while_the_model_is_tested_is_not_undone(check):
    program = """
        import signal
        class Net(nn.Linear):
            def forward(self, x):
                if not torch.is_grad_enabled():  # only the test of the model calls it so
                    signal.raise_signal(signal.SIGUSR1)
                return super().forward(x)
        def handler(*_):
            global is_preempted
            is_preempted = True
        is_preempted = False
        signal.signal(signal.SIGUSR1, handler)
        net = Net(4, 3)
        opt = torch.optim.SGD(net.parameters(), lr=0.1)
        for step in range(3):
            opt.zero_grad()
            F.cross_entropy(net(torch.randn(8, 4)), torch.randint(3, (8,))).backward()
            opt.step()
        print(is_preempted)
    """
    observed = check(program, on_main_thread=True)
    assert observed.printed == "True\n", observed.error


def test_a_handler_from_before_the_watch_is_heeded_and_given_back(project):
    script = project(TRAINING + textwrap.dedent("""
        import _signal, graphcheck, signal
        def handler(*_):
            raise TimeoutError
        signal.signal(signal.SIGUSR1, handler)
        class Interrupting(torch.optim.SGD):
            @property
            def found_inf(self):
                signal.raise_signal(signal.SIGUSR1)  # only graphcheck reads it here
        with graphcheck.watch():
            net(torch.ones(4)).sum().backward()
            try:
                Interrupting(net.parameters(), foreach=False).step()
            except TimeoutError:
                print("caught")
        print(_signal.getsignal(signal.SIGUSR1) is handler, type(_signal.signal).__name__)
    """))  # fmt: skip
    assert run_plainly(script) == ("caught\nTrue builtin_function_or_method\n", None)


BUGGY = TRAINING + textwrap.dedent("""
    hidden = net(torch.ones(4)).exp()
    hidden += 1
    try:
        hidden.sum().backward()
    except RuntimeError:
        print("theirs")
""")


def broken(analysis, event: object = None):
    raise KeyError("ours")


@pytest.mark.parametrize("part", ["rule", "analysis"])
def test_a_failure_of_ours_stays_out_of_a_watched_block(project, part):
    script = project(BUGGY)

    def work():
        if part == "rule":
            object.__setattr__(rules.rule_named("freed-graph"), "check", broken)
        else:
            GradHistory.observe = broken
        with pytest.raises(graphcheck.GraphcheckError, match="KeyError: 'ours'"), graphcheck.watch() as report:
            outcome = execute(script)
        return outcome, [finding.rule for finding in report.findings]

    assert in_fork(work) == (("theirs\n", None), ["inplace-overwrite"])


def test_a_failure_of_a_rule_stays_out_of_a_dry_run(project, graphcheck_run):
    project(TRAINING + textwrap.dedent("""
        from graphcheck.lint import rules
        object.__setattr__(rules.rule_named("freed-graph"), "check", lambda analysis: 1 / 0)
        for _ in range(2):
            net(torch.ones(4)).sum().backward()
            opt.step()
            opt.zero_grad()
        print("to the end")
    """))  # fmt: skip
    ran = graphcheck_run("train.py")
    assert (ran.status, ran.out, ran.json["outcome"]) == (2, "to the end\n", "finished")
    assert "could not check: graphcheck failed" in ran.err and "ZeroDivisionError" in ran.err
