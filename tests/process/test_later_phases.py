"""Which phases a fast-forward run reaches, and that it raises no false alarm on the way."""

import re
import textwrap

import pytest

from graphcheck.lint.findings import Ending, Result
from graphcheck.report import summary
from graphcheck.report.json import document
from graphcheck.runner import later_phases
from tests import cases
from tests.cases import assert_diagnosed, each
from tests.fast_forwarding import fast_forwarded
from tests.support import PRELUDE, run_plainly

GAN = (
    PRELUDE
    + """
import itertools
from tqdm import tqdm
from torch.utils.data import DataLoader, TensorDataset
G, D = nn.Linear(3, 3), nn.Linear(3, 1)
opt_g, opt_d = torch.optim.SGD(G.parameters(), 0.01), torch.optim.SGD(D.parameters(), 0.01)
loader = DataLoader(TensorDataset(torch.randn(2000, 3)), batch_size=2)
def update(adversarial):
    fake = G(torch.randn(4, 3))
    loss = fake.pow(2).mean()
    if adversarial:
        loss = loss - D(fake).mean()
        opt_d.zero_grad()
        D(fake.detach()).mean().backward()
        opt_d.step()
    opt_g.zero_grad()
    loss.backward()
    opt_g.step()
"""
)

# The line of each that ends in `# gate` lets a conflict happen.
REACHABLE = {
    "a millionth step": """
        for step in range(2_000_000):
            update(step >= 1_000_000)  # gate
    """,
    "a late epoch": """
        for epoch in range(1, 101):
            for batch in loader:
                update(epoch > 20)  # gate
    """,
    "a count across epochs": """
        done = 0
        for epoch in range(200):
            for batch in tqdm(loader, disable=True):
                update(done >= 50_500)  # gate
                done += 1
    """,
    "a count made of epoch and index": """
        for epoch in range(200):
            with tqdm(range(len(loader))) as bar:
                for i, batch in zip(bar, loader):
                    update(epoch * len(loader) + i > 10_321)  # gate
    """,
    "a count of samples": """
        seen = 0
        while seen < 25_000_000:
            update(seen > 3_000_001)  # gate
            seen += 32
    """,
    "a countdown": """
        left = 90_000
        while True:
            update(left <= 0)  # gate
            left -= 1
    """,
    "a count in a dict": """
        state = {"step": 0}
        for _ in itertools.count():
            state["step"] = state["step"] + 1
            update(state["step"] == 77_777)  # gate
    """,
    "a count in a buffer": """
        G.register_buffer("updates", torch.zeros((), dtype=torch.long))
        for _ in range(100_000):
            G.updates.add_(1)
            update(G.updates > 40_000)  # gate
    """,
    "a count in a closure": """
        def main():
            n = 0
            def tick():
                nonlocal n
                n += 1
                return n
            for _ in range(100_000):
                update(tick() > 30_000)  # gate
        main()
    """,
    "a scheduler's count": """
        schedule = torch.optim.lr_scheduler.StepLR(opt_g, 10**6)
        for _ in range(100_000):
            update(schedule.last_epoch >= 30_000)  # gate
            schedule.step()
    """,
    "a window": """
        for step in range(100_000):
            update(40_000 <= step < 40_010)  # gate
    """,
    "a fraction of the run": """
        for step in range(100_000):
            progress = step / 100_000
            update(progress > 0.6)  # gate
    """,
    "a ramp": """
        for step in range(100_000):
            weight = max(0, step - 20_000) / 1000  # gate
            update(weight > 0)  # gate
    """,
    "a stage": """
        for step in range(100_000):
            stage = step // 10_000
            update(stage == 3)  # gate
    """,
    "a milestone": """
        for epoch in range(100):
            for batch in loader:
                update(epoch in (30, 60))  # gate
    """,
    "now and then": """
        for step in range(100_000):
            update(step % 5000 == 4999)  # gate
    """,
    "now and then, and late": """
        for step in range(100_000):
            update(step % 100 == 0 and step > 25_050)  # gate
    """,
    "late, and now and then": """
        for step in range(100_000):
            update(step > 25_050 and step % 1000 == 0)  # gate
    """,
    "one batch of a late epoch": """
        for epoch in range(50):
            for i, batch in enumerate(loader):
                update(i == 700 and epoch >= 30)  # gate
    """,
    "one gate behind another": """
        for step in range(100_000):
            late = False
            if step > 10_000:
                late = step > 60_000  # gate
            update(late)
    """,
    "a switch at the end of an epoch": """
        on = False
        for epoch in range(50):
            for batch in loader:
                update(on)
            if epoch + 1 == 35:  # gate
                on = True
    """,
    "one helper with two limits": """
        def after(count, start):
            return count >= start  # gate
        for step in range(100_000):
            scale = 2 if after(step, 500) else 1
            update(after(step, 70_000))
    """,
    "a schedule": """
        for step in range(100_000):
            active = set()
            for name, start in {"pixel": 0, "style": 900, "critic": 45_000}.items():
                if step >= start:  # gate
                    active.add(name)
            update("critic" in active)
    """,
    "a generator of batches": """
        def batches():
            for _ in range(100):
                yield torch.randn(2, 3)
        step = 0
        for epoch in range(1000):
            for batch in batches():
                step += 1
                update(step > 30_050)  # gate
    """,
    "an endless stream": """
        def forever():
            while True:
                yield from loader
        for step, batch in enumerate(forever()):
            update(step > 800_000)  # gate
    """,
    "episodes": """
        frames = 0
        for episode in range(5000):
            done, t = False, 0
            while not done:
                t, done = t + 1, bool(torch.rand(()) < 0.02)
                frames += 1
                update(frames > 50_000)  # gate
    """,
    "a second stage": """
        for step in range(50_000):  # gate
            update(False)
        for step in range(50_000):
            update(True)
    """,
    "a second call": """
        def train(adversarial):
            for epoch in range(30):  # gate
                for batch in loader:  # gate
                    update(adversarial)
        train(False)
        train(True)
    """,
    "behind two periods, one within the other": """
        for step in range(200_000):
            update(False)
            if (step + 1) % 5 == 0:
                update(False)
            if (step + 1) % 1000 == 0 and step > 100_000:  # gate
                update(True)
    """,
    "a list of stages": """
        for stage in ["pixel", "style", "texture", "critic"]:
            for step in range(10_000):  # gate
                update(stage == "critic")
    """,
    "a stage that a break ends": """
        step = 0
        for batch in itertools.cycle(loader):  # gate
            update(False)
            step += 1
            if step >= 20_000:
                break
        for batch in loader:
            update(True)
    """,
    "behind early stopping": """
        best, patience = 0.0, 0
        for epoch in range(100):
            for batch in loader:
                update(epoch >= 40)  # gate
            if epoch > 1e9 * best:
                patience += 1
            else:
                patience = 0
            if patience > 10:
                break
    """,
}

UNREACHABLE = {
    "beyond the loop": """
        for step in range(1000):
            update(step >= 1000)
    """,
    "beyond an epoch": """
        for epoch in range(20):
            for i, batch in enumerate(tqdm(loader, disable=True)):
                update(i >= 1000)
    """,
    "beyond a break": """
        step = 0
        for epoch in range(1000):
            for batch in loader:
                update(step > 5500)
                step += 1
                if step >= 5400:
                    raise SystemExit
    """,
    "beyond a while": """
        step = 0
        while step < 5000:
            update(step >= 5000)
            step += 1
    """,
    "beyond a generator": """
        def steps():
            yield from range(3000)
        for step in steps():
            update(step > 3000)
    """,
    "between two counts": """
        for step in range(0, 10_000, 2):
            update(step == 5001)
    """,
}


def marked(path, word):
    return [number for number, line in enumerate(path.read_text().splitlines(), 1) if line.endswith(f"# {word}")]


@pytest.mark.parametrize("loop", REACHABLE.values(), ids=REACHABLE)
def test_a_conflict_in_a_later_phase_is_found_and_names_its_condition(loop, project):
    pytest.importorskip("tqdm")
    path = project(loop, prelude=GAN)
    observed, _ = fast_forwarded(path)
    assert observed.only("step-before-backward").phase.line in marked(path, "gate"), observed.text
    assert observed.result.backwards < 200
    assert not observed.result.unreached and not observed.result.remarks, observed.text


@pytest.mark.parametrize("loop", UNREACHABLE.values(), ids=UNREACHABLE)
def test_what_no_real_run_reaches_is_named_and_not_run(loop, project):
    pytest.importorskip("tqdm")
    observed, _ = fast_forwarded(project(loop, prelude=GAN))
    observed.assert_clean()
    assert len(observed.result.unreached) == 2
    assert summary.headline(observed.result).startswith("2 training calls never ran")
    assert observed.result.backwards < 200


@each(cases.load("late"))
def test_a_labelled_case(case, project):
    report = document(fast_forwarded(project(case.source, prelude=""))[0].result)
    assert report["backwards"] <= 600
    if case.is_clean:
        assert not case.alarms(report)
    else:
        assert_diagnosed(case, report)


NET = PRELUDE + textwrap.dedent("""
    body, head = nn.Linear(3, 3), nn.Linear(3, 1)
    opt = torch.optim.SGD([*body.parameters(), *head.parameters()], 0.01)
    def loss():
        return head(body(torch.randn(4, 3))).pow(2).mean()
    def train():
        opt.zero_grad()
        loss().backward()
        opt.step()
""")

CORRECT = {
    "an epoch that ends inside a window": """
        for epoch in range(12):
            opt.zero_grad()
            for i in range(43):
                loss().backward()
                if (i + 1) % 4 == 0:
                    opt.step()
                    opt.zero_grad()
            if epoch in (3, 6, 9):
                opt.param_groups[0]["lr"] /= 2
    """,
    "a window that two gates open and close": """
        other = nn.Linear(3, 1)
        slow = torch.optim.SGD(other.parameters(), 0.01)
        for step in range(700):
            train()
            if step % 7 == 0:
                slow.zero_grad()
            other(torch.randn(4, 3)).mean().backward()
            if step % 7 == 6:
                slow.step()
            if step == 333 or step > 601:
                opt.param_groups[0]["lr"] *= 0.9
    """,
    "turns of freezing": """
        for step in range(900):
            if step % 100 == 0:
                head.requires_grad_(False)
            if step % 100 == 40:
                head.requires_grad_(True)
            if step >= 570 and step % 100 >= 40:
                head(torch.randn(4, 3)).mean().backward()
            train()
    """,
    "a thaw that waits for a list": """
        head.requires_grad_(False)
        history = []
        for step in range(700):
            history.append(step)
            if len(history) >= 400:
                head.requires_grad_(True)
            if step >= 600:
                head(torch.randn(4, 3)).mean().backward()
            train()
    """,
    "a freeze for a part of each epoch": """
        for epoch in range(6):
            head.requires_grad_(False)
            for i in range(100):
                if i == 50:
                    head.requires_grad_(True)
                if i >= 60:
                    head(torch.randn(4, 3)).mean().backward()
                train()
    """,
    "a warm-up behind a detach": """
        opt = torch.optim.SGD(head.parameters(), 0.01)
        opt_body = torch.optim.SGD(body.parameters(), 0.01)
        for step in range(600):
            hidden = body(torch.randn(4, 3))
            opt.zero_grad(), opt_body.zero_grad()
            head(hidden.detach() if step < 500 else hidden).pow(2).mean().backward()
            opt.step(), opt_body.step()
    """,
    "parameters that join later": """
        opt = torch.optim.SGD(head.parameters(), 0.01)
        for step in range(600):
            if step == 500:
                body.zero_grad()
                opt.add_param_group({"params": body.parameters()})
            train()
    """,
    "a graph that is kept for a rare penalty": """
        for step in range(1, 600):
            opt.zero_grad()
            value = loss()
            value.backward(retain_graph=True)
            if step % 500 == 0:
                value.sqrt().backward()
            opt.step()
    """,
}


@pytest.mark.parametrize("loop", CORRECT.values(), ids=CORRECT)
def test_a_jump_raises_no_false_alarm(loop, project):
    path = project(loop, prelude=NET)
    assert run_plainly(path)[1] is None
    observed, has_fast_forwarded = fast_forwarded(path)
    assert has_fast_forwarded and observed.result.fast_forward.phases
    observed.assert_clean()
    assert "needless-retain" not in [finding.rule for finding in observed.findings]


WITHOUT_PHASES = {
    "logging and saving": """
        running, losses = 0.0, []
        for step in range(10**6):
            train()
            running += loss().item()
            if step % 100 == 99:
                print(f"{running / 100:.3f}")
                running = 0.0
            if step % 1000 == 0 and step > 0:
                torch.save(body.state_dict(), f"{step}.pt")
            if step >= 50_000:
                break
        torch.save(body.state_dict(), "last.pt")
    """,
    "turns that the first steps have shown": """
        for step in range(10**6):
            for _ in range(2):
                train()
            if step % 2 == 0:
                train()
    """,
}


@pytest.mark.parametrize("loop", WITHOUT_PHASES.values(), ids=WITHOUT_PHASES)
def test_a_script_without_later_phases_runs_once(loop, project):
    observed, has_fast_forwarded = fast_forwarded(project(loop, prelude=NET))
    assert not has_fast_forwarded
    assert summary.headline(observed.result) == "no findings in the first 6 steps (opt 6 steps)"


def test_a_crash_of_the_scripts_own_after_a_jump_is_no_failure(project):
    source = """
        seen = []
        for step in range(10_000):
            train()
            seen.append(step)
            if step > 5000:
                (loss() * seen[step - 10]).backward()
    """
    observed, _ = fast_forwarded(project(source, prelude=NET))
    observed.assert_clean()
    (remark,) = observed.result.remarks
    assert re.match("could not reach .* `step > 5000` .* raised .*index out of range", remark)
    assert len(observed.result.unreached) == 1


@pytest.mark.parametrize(("second", "phases"), [("step > 2000", 1), ("step > 4000", 2)])
def test_a_condition_that_is_written_twice_is_one_phase(second, phases, project):
    source = f"""
        for step in range(10_000):
            if step > 2000:
                train()
            train()
            if {second}:
                train()
    """
    observed, _ = fast_forwarded(project(source, prelude=NET))
    assert len(observed.result.fast_forward.phases) == phases


def test_a_second_run_that_reaches_no_phase_leaves_the_result_partial():
    first = Result(backwards=6, steps={"opt": 6}, ending=Ending.STEPS_TAKEN)
    assert later_phases.joined(first, Result().ended(Ending.CRASHED, None, "OSError: no network")).is_partial
    assert not later_phases.joined(first, first.ended(Ending.FINISHED)).is_partial


@pytest.mark.parametrize(
    ("source", "rule"),
    [
        (
            """
            for step in range(10_000):
                if step < 4000:
                    opt.zero_grad()
                loss().backward()
                opt.step()
            """,
            "gradient-reused",
        ),
        (
            """
            for step in range(10_000):
                opt.zero_grad()
                loss().backward()
                if step >= 4000:
                    opt.zero_grad(), print(step)
                opt.step()
            """,
            "gradient-discarded",
        ),
        (
            """
            total = 0
            for step in range(10_000):
                train()
                if step >= 4000:
                    total = total + loss()
            """,
            "growing-graph",
        ),
    ],
)
def test_the_rules_that_count_also_judge_a_later_phase(source, rule, project):
    observed, _ = fast_forwarded(project(source, prelude=NET))
    assert "4000" in observed.path.read_text().splitlines()[observed.only(rule).phase.line - 1]


def test_an_optimizer_of_a_second_stage_is_reached_past_a_long_preparation(project):
    source = """
        net = nn.Linear(3, 1)
        for _ in range(5000):
            torch.autograd.grad(net(torch.randn(4, 3)).sum(), net.weight)
        tuner = torch.optim.SGD(net.parameters(), 0.01)
        for _ in range(5000):
            net(torch.randn(4, 3)).mean().backward()
            tuner.step()
    """
    observed, _ = fast_forwarded(project(source))
    assert observed.only("gradient-reused").optimizer == "tuner"
    assert observed.result.backwards < 200


def test_each_layer_that_is_trained_in_its_turn_is_reached(project):
    source = """
        layers = [nn.Linear(3, 3) for _ in range(12)]
        optimizers = [torch.optim.SGD(layer.parameters(), 0.01) for layer in layers]
        for index in range(12):
            for _ in range(1000):
                optimizers[index].zero_grad()
                layers[index](torch.randn(4, 3)).pow(2).mean().backward()
                optimizers[index].step()
    """
    observed, _ = fast_forwarded(project(source))
    observed.assert_clean()
    assert len(observed.result.steps) == 12 and not observed.result.lagging, observed.text


def test_an_uncalled_function_that_calls_itself_is_named(project):
    source = """
        def refine(depth):
            if depth:
                refine(depth - 1)
            if depth > 2:
                D(torch.randn(4, 3)).mean().backward()
        for step in range(20):
            update(False)
    """
    observed, _ = fast_forwarded(project(GAN + textwrap.dedent(source), prelude=""))
    assert "refine" in [call.why.function for call in observed.result.unreached], observed.text


def test_a_gate_in_another_file(project):
    pytest.importorskip("tqdm")
    project("def weight(count, start=250_000):\n    return 0.0 if count < start else 1.0\n", "schedule.py", prelude="")
    source = """
        import schedule
        for step in range(10**6):
            update(schedule.weight(step))
    """
    phase = fast_forwarded(project(source, prelude=GAN))[0].only("step-before-backward").phase
    assert phase.file.endswith("schedule.py") and phase.line == 2


def test_a_long_validation_is_cut_short(project):
    source = """
        class Held(torch.utils.data.Dataset):
            def __len__(self):
                return 10**6
            def __getitem__(self, index):
                assert index < 100
                return torch.randn(3)
        for epoch in range(3):
            for _ in range(1000):
                train()
            torch.set_grad_enabled(False)
            for batch in torch.utils.data.DataLoader(Held(), batch_size=4):
                body(batch)
    """
    fast_forwarded(project(source, prelude=NET))[0].only("detached-loss")


LIGHTNING = """
    import lightning as L
    from torch.utils.data import DataLoader
    class Gan(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.G, self.D = nn.Linear(3, 3), nn.Linear(3, 1)
            self.automatic_optimization, self.validated = False, False
        def configure_optimizers(self):
            return [torch.optim.SGD(net.parameters(), 0.01) for net in (self.G, self.D)]
        def training_step(self, batch, index):
            opt_g, opt_d = self.optimizers()
            fake = self.G(batch)
            loss = fake.pow(2).mean()
            if CONDITION:
                loss = loss - self.D(fake).mean()
                opt_d.zero_grad()
                self.manual_backward(self.D(fake.detach()).mean())
                opt_d.step()
            opt_g.zero_grad()
            self.manual_backward(loss)
            opt_g.step()
        def validation_step(self, batch, index):
            self.validated = not self.trainer.sanity_checking
    loader = DataLoader(torch.randn(4000, 3), batch_size=2)
    L.Trainer(logger=False, enable_checkpointing=False, enable_progress_bar=False, OPTIONS).fit(Gan(), loader, loader)
"""


@pytest.mark.parametrize(
    ("condition", "options", "is_reachable"),
    [
        ("self.global_step >= 50_001", "max_epochs=100", True),
        ("self.current_epoch >= 20", "max_epochs=100", True),
        ("index == 1500", "max_epochs=1", True),
        ("self.validated", "max_epochs=100, check_val_every_n_epoch=30", True),
        ("self.validated", "max_steps=9000, val_check_interval=700", True),
        ("self.global_step >= 9000", "max_steps=9000", False),
        ("self.current_epoch >= 20", "max_epochs=20", False),
    ],
)
def test_lightning(condition, options, is_reachable, project):
    pytest.importorskip("lightning")
    observed, _ = fast_forwarded(project(LIGHTNING.replace("CONDITION", condition).replace("OPTIONS", options)))
    assert observed.rules == ["step-before-backward"] * is_reachable, observed.text
    assert len(observed.result.unreached) == (0 if is_reachable else 2)
    assert len(observed.result.training) == 2 and not observed.result.remarks, observed.text


TRAINER = """
    from transformers import Trainer, TrainerCallback, TrainingArguments
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head, self.evaluated = nn.Linear(3, 3), nn.Linear(3, 1), False
        def forward(self, x, labels=None):
            return self.head(self.body(x).sigmoid())
    class Penalised(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, **_):
            hidden = model.body(inputs["x"]).sigmoid()
            if model.training and (CONDITION):
                hidden += 1
            model.evaluated |= not model.training
            loss = model.head(hidden).pow(2).mean()
            return (loss, {"hidden": hidden}) if return_outputs else loss
    data = [{"x": x, "labels": 0} for x in torch.randn(4000, 3)]
    options = TrainingArguments("out", use_cpu=True, report_to=[], save_strategy="no", disable_tqdm=True, OPTIONS)
    Penalised(Net(), options, train_dataset=data, eval_dataset=data[:8]).train()
"""


@pytest.mark.parametrize(
    ("condition", "options", "is_reachable"),
    [
        ("self.state.global_step >= 30_100", "num_train_epochs=100", True),
        ("self.state.epoch >= 20", "num_train_epochs=100, gradient_accumulation_steps=3", True),
        ("model.evaluated", "max_steps=9000, eval_strategy='steps', eval_steps=1300", True),
        ("model.evaluated", "num_train_epochs=3, eval_strategy='epoch'", True),
        ("self.state.global_step >= 9000", "max_steps=9000", False),
    ],
)
def test_the_trainer_of_transformers(condition, options, is_reachable, project):
    pytest.importorskip("transformers.trainer")
    observed, _ = fast_forwarded(project(TRAINER.replace("CONDITION", condition).replace("OPTIONS", options)))
    assert observed.rules == ["inplace-overwrite"] * is_reachable, observed.text
    assert not observed.result.remarks, observed.text


def test_a_stage_that_is_imported_under_another_name_is_reached(project):
    project("def second(update):\n    for _ in range(100): update(True)", "stages.py", prelude="")
    source = "from stages import second as finish\nfor _ in range(5000): update(False)\nfinish(update)"
    run, _ = fast_forwarded(project(source, prelude=GAN))
    assert "step-before-backward" in run.rules


def test_an_inner_loop_of_one_pass_does_not_keep_the_fast_forward_going(project):
    source = """
        for epoch in range(5):
            for _ in range(500):
                for _ in range(int("1")):
                    update(False)
    """
    run, _ = fast_forwarded(project(source, prelude=GAN))
    assert run.result.fast_forward.is_complete


def test_an_object_with_a_count_is_not_kept_alive_with_its_graph(project):
    source = """
        class Solver:
            def solve(self):
                self.calls = 0
                while self.calls < 2:
                    self.state = loss()
                    self.calls += 1
                if self.calls > 100:
                    train()
                return self.state

        for step in range(10_000):
            opt.zero_grad()
            Solver().solve().backward()
            opt.step()
            if step >= 4000:
                train()
    """
    observed, has_jumped = fast_forwarded(project(source, prelude=NET))
    assert has_jumped and not observed.findings, observed.text


@pytest.mark.parametrize(
    ("branch", "severity"),
    [
        ("if step > 2000: total = total + loss().item()", "warning"),
        ("if step < 2000: total = total + loss().item()", "note"),
        ("if total > 0: total = total + loss().item()", "note"),
    ],
    ids=["for good", "for a time", "by the data"],
)
def test_a_dead_term_is_no_mere_note_if_its_branch_stays_open(project, branch, severity):
    source = f"""
        for step in range(10_000):
            total = loss().abs()
            {branch}
            opt.zero_grad()
            total.backward()
            opt.step()
    """
    observed, _ = fast_forwarded(project(source, prelude=NET))
    assert [(each.rule, each.severity) for each in observed.findings] == [("dead-loss-term", severity)]
