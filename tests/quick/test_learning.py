"""The rules for why a network does not learn, on forms and look-alikes beyond the labelled cases."""

import pytest

from graphcheck.report import summary
from tests.quick.test_flow import loop
from tests.support import observe_here

ONE = "opt = sgd(a)"
BOTH = "opt = sgd(a, b)"
GAN = "opt, other = sgd(a), sgd(b)"
SCALED = "opt, scaler = sgd(a), torch.amp.GradScaler('cpu')"
NO_GPU = "opt, scaler = sgd(a), torch.amp.GradScaler('cuda')"
DDP = "import torch.distributed as dist; dist.init_process_group('gloo', store=dist.HashStore(), rank=0, world_size=1); ddp = nn.parallel.DistributedDataParallel(a); opt = sgd(a)"
TRAIN = "opt.zero_grad(); loss_of(a(batch())).backward(); opt.step()"
UPDATE = "opt.zero_grad(); loss.backward(); opt.step()"
CRITIC = "other.zero_grad(); loss_of(b(batch())).backward(); other.step()"
CLIP = "nn.utils.clip_grad_norm_(a.parameters(), 1.0)"
SCALE = "opt.zero_grad(); scaler.scale(loss_of(a(batch()))).backward()"
COSINE = "torch.optim.lr_scheduler.CosineAnnealingLR"

BUGGY = {
    "a detached term": ("dead-loss-term", ONE, f"out = a(batch()); extra = out.abs().mean().detach()  # blame; loss = loss_of(out) + extra; {UPDATE}"),
    "a weighted number": ("dead-loss-term", ONE, f"out = a(batch()); extra = out.abs().mean().item()  # blame; loss = 0.1 * extra + loss_of(out); {UPDATE}"),
    "a number added in place": ("dead-loss-term", ONE, f"out = a(batch()); loss = loss_of(out); loss += 0.1 * out.abs().mean().item()  # blame; {UPDATE}"),
    "a term through NumPy": ("dead-loss-term", ONE, f"out = a(batch()); array = out.detach().numpy()  # blame; loss = loss_of(out) + torch.tensor(np.abs(array).mean()); {UPDATE}"),
    "a term rebuilt as a leaf": ("dead-loss-term", ONE, f"out = a(batch()); value = out.abs().mean().item()  # blame; loss = loss_of(out) + torch.tensor(value, requires_grad=True); {UPDATE}"),
    "a penalty on .data": ("dead-loss-term", ONE, f"size = sum(p.data.square().sum() for p in a.parameters())  # blame; loss = loss_of(a(batch())) + size; {UPDATE}"),
    "a perceptual term under no_grad": ("dead-loss-term", ONE, f"out = a(batch()); with torch.no_grad(): seen = b(out)  # blame; loss = loss_of(out) + loss_of(seen); {UPDATE}"),
    "a term on a hard choice": ("dead-loss-term", ONE, f"out = a(batch()); mask = (out > 0).float()  # blame; loss = loss_of(out) + (1 - mask.mean()); {UPDATE}"),
    "a dead term in a dict": ("dead-loss-term", ONE, f"out = a(batch()); parts = dict(fit=loss_of(out)); parts['kl'] = out.abs().mean().detach()  # blame; loss = sum(parts.values()); {UPDATE}"),
    "a dead term in a stack": ("dead-loss-term", ONE, f"out = a(batch()); kl = out.abs().mean().detach()  # blame; loss = torch.stack([loss_of(out), kl]).sum() / 2; {UPDATE}"),
    "a dead term for each sample": ("dead-loss-term", ONE, f"out = a(batch()); kl = out.abs().sum(1).detach()  # blame; loss = (out.square().sum(1) + kl).mean(); {UPDATE}"),
    "a critic's term on a detached fake": ("dead-loss-term", GAN, f"fake = a(batch()); score = b(fake.detach()).mean()  # blame; loss = loss_of(fake) - score; {UPDATE}; {CRITIC}"),
    "a scaled loss run twice": ("duplicate-backward", SCALED, "opt.zero_grad(); loss = loss_of(a(batch())); scaler.scale(loss).backward(retain_graph=True); scaler.scale(loss).backward()  # blame; scaler.step(opt); scaler.update()"),
    "a clip by value after the step": ("misplaced-clip", ONE, f"{TRAIN}; nn.utils.clip_grad_value_(a.parameters(), clip_value=1)  # blame"),
    "a clip before the clear": ("misplaced-clip", ONE, f"{CLIP}  # blame; {TRAIN}"),
    "a plain step on scaled gradients": ("scaler-misuse", SCALED.replace("'cpu'", "'cpu', init_scale=4.0"), f"{SCALE}; opt.step()  # blame; scaler.update()"),
    "a scaled clip without a GPU": ("scaler-misuse", NO_GPU, f"{SCALE}; {CLIP}  # blame; scaler.step(opt); scaler.update()"),
    "no update without a GPU": ("scaler-misuse", NO_GPU, f"{SCALE}; scaler.step(opt)  # blame"),
    "no update": ("scaler-misuse", SCALED, f"{SCALE}; scaler.step(opt)  # blame"),
    "an update after each micro-batch": ("scaler-misuse", SCALED, f"{SCALE}; i % 2 and scaler.step(opt); scaler.update()  # blame"),
    "a second loss that is not scaled": ("scaler-misuse", f"{SCALED}; other = sgd(b)", f"{SCALE}; scaler.step(opt); other.zero_grad(); loss_of(b(batch())).backward(); scaler.step(other)  # blame; scaler.update()"),
    "weights in float16": ("scaler-misuse", f"a.half(); {SCALED}", "scaler.scale(loss_of(a(batch().half()).float())).backward(); scaler.step(opt)  # blame"),
    "a schedule of a replaced optimizer": ("scheduler-misuse", f"{ONE}; plan = {COSINE}(opt, 100); {ONE}", f"{TRAIN}; plan.step()  # blame"),
    "a linear decay for each micro-batch": ("scheduler-misuse", f"{ONE}; plan = torch.optim.lr_scheduler.LinearLR(opt, 1.0, 0.1, 8)", f"{TRAIN}; [plan.step() for _ in range(3)]  # blame"),
    "a second backward for one DDP forward": ("unsynced-gradient", DDP, "opt.zero_grad(); out = ddp(batch())  # blame; loss_of(out).backward(retain_graph=True); out.mean().backward(); opt.step()"),
    "a soft update onto itself": ("self-copy", f"{ONE}; target = a", f"{TRAIN}; [t.data.mul_(0.9).add_(p.data, alpha=0.1) for t, p in zip(target.parameters(), a.parameters())]  # blame"),
    "a best state that is no copy": ("self-copy", f"{ONE}; best = a.state_dict()", f"{TRAIN}; i == 7 and a.load_state_dict(best)  # blame"),
    "a misspelt flag": ("ineffective-freeze", f"{ONE}\na.weight.require_grad = False  # blame", TRAIN),
    "the method replaced by a flag": ("ineffective-freeze", f"{ONE}\na.requires_grad_ = False  # blame", TRAIN),
    "a write to an inference tensor": ("inference-tensor", f"{ONE}\nwith torch.inference_mode(): total = torch.zeros(())  # blame", f"{TRAIN}; total += 1"),
    "a view of an inference tensor": ("inference-tensor", ONE, f"with torch.inference_mode(): x = b(batch())  # blame; loss = loss_of(a(x[:2])); {UPDATE}"),
    "a log of a negative number": ("non-finite-loss", ONE, f"out = a(batch()); mask = out.masked_fill(torch.eye(5, 4).bool(), -torch.inf).softmax(1); logs = out.log()  # blame; loss = (mask * logs).mean(); {UPDATE}"),
    "a row that is masked entirely": ("non-finite-loss", ONE, f"scores = a(batch()) + torch.full((5, 4), -torch.inf); shares = scores.softmax(1)  # blame; loss = loss_of(shares); {UPDATE}"),
    "NaN from NumPy": ("non-finite-loss", ONE, f"x = torch.from_numpy(np.full((5, 4), np.nan, 'float32')); out = a(x)  # blame; loss = loss_of(out); {UPDATE}"),
    "NaN under anomaly mode": ("non-finite-loss", ONE, "out = a(batch()).sqrt()  # blame; with torch.autograd.detect_anomaly(): loss_of(out).backward()"),
    "NaN gradient inside L-BFGS": ("non-finite-gradient", "opt = torch.optim.LBFGS(a.parameters())\ndef closure():\n    opt.zero_grad()\n    loss = (a(batch()) * 0).sqrt().sum()  # blame\n    loss.backward()\n    return loss", "opt.step(closure)"),
    "a rounded output": ("no-update", ONE, f"out = (a(batch()) * 9).round()  # blame; loss = loss_of(out); {UPDATE}"),
    "a softmax over one value": ("no-update", ONE, f"out = a(batch())[:, :1].softmax(1)  # blame; loss = loss_of(out); {UPDATE}"),
    "a difference with itself": ("no-update", ONE, f"out = a(batch()); loss = F.softplus(out - out).mean(); {UPDATE}"),
    "one of two steps forgotten": ("gradient-discarded", GAN, f"{TRAIN}; other.zero_grad()  # blame; loss_of(b(batch())).backward()"),
    "a new optimizer in each step": ("gradient-reused", "", "opt = sgd(a); loss_of(a(batch())).backward(); opt.step()  # blame"),
    "descent on a plain tensor": ("gradient-reused", "w = torch.ones(4, requires_grad=True)", "loss_of(batch() @ w).backward(); w.data -= 0.01 * w.grad.data  # blame"),
    "a copied gradient for a shared network": ("gradient-reused", ONE, "opt.zero_grad(); loss_of(b(batch())).backward(); a.weight.grad = b.weight.grad.clone(); opt.step()  # blame"),
    "a layer made in each step": ("unoptimized-parameter", ONE, f"out = nn.Linear(4, 4)(a(batch()))  # blame; loss = loss_of(out); {UPDATE}"),
    "a part behind NumPy": ("no-gradient", BOTH, f"array = a(batch()).detach().numpy()  # blame; loss = loss_of(b(torch.from_numpy(array * 2))); {UPDATE}"),
    "replaced parameters under a scaler": ("no-gradient", "opt = sgd(a); scaler = torch.amp.GradScaler('cpu'); a.load_state_dict(b.state_dict(), assign=True)", f"{SCALE}; scaler.step(opt)"),
    "a frozen layer with zeroed gradients": ("ineffective-freeze", "opt = sgd(a, b, momentum=0.9)", "i == 3 and a.requires_grad_(False)  # blame; opt.zero_grad(set_to_none=False); loss_of(b(a(batch()))).backward(); opt.step()"),
    "a sigmoid before a loss on logits": ("double-activation", ONE, f"out = a(batch()).sigmoid()  # blame; loss = F.binary_cross_entropy_with_logits(out.view(-1), torch.ones(20)); {UPDATE}"),
    "a gradient read from a converted leaf": ("unoptimized-parameter", "w = torch.ones(4, requires_grad=True).double()  # blame", "(w + 1).sum().backward(); w.grad"),
    "dropout recomputed with other draws": ("stale-recompute", f"{ONE}; from torch.utils.checkpoint import checkpoint", f"out = checkpoint(lambda x: F.dropout(a(x)).tanh(), batch(), use_reentrant=False, preserve_rng_state=False)  # blame; loss = loss_of(out); {UPDATE}"),
    "an error that ends a thread": ("detached-loss", "import threading\ndef work():\n    loss = a(batch()).detach().sum()  # blame\n    loss.backward()\nworker = threading.Thread(target=work); worker.start(); worker.join()", "pass"),
}  # fmt: skip

CORRECT = {
    "probabilities as the target": (ONE, f"loss = F.cross_entropy(a(batch()), a(batch()).softmax(1)) + F.binary_cross_entropy_with_logits(a(batch()), a(batch()).sigmoid()); {UPDATE}"),
    "a frozen layer that plain SGD leaves alone": (BOTH, "i == 3 and a.requires_grad_(False); opt.zero_grad(set_to_none=False); loss_of(b(a(batch()))).backward(); opt.step()"),
    "a value from one loss and a gradient from another": (ONE, f"out = a(batch()); soft, hard = loss_of(out), out.abs().mean(); loss = hard.detach() + soft - soft.detach(); {UPDATE}"),
    "a correction under no_grad": (ONE, f"out = a(batch()); soft, hard = loss_of(out), out.abs().mean(); with torch.no_grad(): gap = hard - soft; loss = soft + gap; {UPDATE}"),
    "the entropy of a target": (ONE, f"with torch.no_grad(): p = a(batch()).softmax(1); loss = F.cross_entropy(a(batch()), p) + (p * p.log()).sum(1).mean(); {UPDATE}"),
    "a baseline of past losses": (f"{ONE}; baseline = 0.0", f"raw = loss_of(a(batch())); loss = raw - baseline; {UPDATE}; baseline = 0.9 * baseline + 0.1 * raw.item()"),
    "a detached value that is trained too": (BOTH, f"x = batch(); value = b(x); loss = (a(x) - value.detach()).mean() + loss_of(value); {UPDATE}"),
    "a weight from item() beside a constant": (ONE, f"out = a(batch()); weight = 1 / out.abs().mean().item(); loss = weight * loss_of(out) + 1e-3; {UPDATE}"),
    "a constant of the critic's in the generator's loss": (GAN, f"loss = b(batch()).mean().detach() - b(a(batch())).mean(); {UPDATE}; {CRITIC}"),
    "one backward for two optimizers": (GAN, "fake = a(batch()); opt.zero_grad(); other.zero_grad(); (loss_of(fake) + loss_of(b(fake.detach()))).backward(); opt.step(); other.step()"),
    "a codebook that is moved by hand": (f"{ONE}; book = torch.randn(6, 4)", f"out = a(batch()); near = book[torch.cdist(out, book).argmin(1)] * torch.cdist(out, book).argmin(1)[:, None].gt(-1); loss = loss_of(near - out) + loss_of(near - out.detach()); {UPDATE}"),
    "a backward in two stages": (BOTH, "opt.zero_grad(); hidden = a(batch()); cut = hidden.detach().requires_grad_(); (loss_of(b(cut)) + cut.abs().mean()).backward(); hidden.backward(cut.grad); opt.step()"),
    "a metric beside the loss": (ONE, f"out = a(batch()); metric = out.abs().mean(); loss = loss_of(out); {UPDATE}; metric.item()"),
    "two backward calls and their logged sum": (ONE, "opt.zero_grad(); one = loss_of(a(batch())); one.backward(); two = a(batch()).abs().mean(); two.backward(); opt.step(); (one + two).item()"),
    "rows of a Jacobian": (ONE, "opt.zero_grad(); out = a(batch()).sum(0); [out.backward(row, retain_graph=k < 3) for k, row in enumerate(torch.eye(4))]; opt.step()"),
    "one clip for two networks in turn": (GAN, "a.zero_grad(); b.zero_grad(); everything = [*a.parameters(), *b.parameters()]; loss_of(a(batch())).backward(); nn.utils.clip_grad_norm_(everything, 1); opt.step(); loss_of(b(batch())).backward(); other.step()"),
    "a scaler that is switched off": (f"{ONE}; scaler = torch.amp.GradScaler('cpu', enabled=False)", f"{SCALE}; {CLIP}; scaler.step(opt)"),
    "unscaling by hand": (SCALED, f"{SCALE}; [p.grad.div_(65536) for p in a.parameters()]; {CLIP}; opt.step()"),
    "two losses scaled ahead": (f"{SCALED}; other = sgd(b)", "a.zero_grad(); b.zero_grad(); one, two = scaler.scale(loss_of(a(batch()))), scaler.scale(loss_of(b(batch()))); (one / 2).backward(); two.backward(); scaler.step(opt); scaler.step(other); scaler.update()"),
    "a scaler without a GPU, in order": (NO_GPU, f"{SCALE}; scaler.unscale_(opt); {CLIP}; scaler.step(opt); scaler.update()"),
    "a warm-up that ends": (f"{ONE}; plan = torch.optim.lr_scheduler.LinearLR(opt, 0.1, 1.0, 3)", f"{TRAIN}; plan.step(); plan.step()"),
    "a new optimizer with its own schedule": (f"{ONE}; old = {COSINE}(opt, 100); {ONE}; plan = {COSINE}(opt, 100)", f"{TRAIN}; plan.step(); old.step()"),
    "weights averaged by hand": (DDP, f"{TRAIN}; i % 4 == 3 and dist.all_reduce(nn.utils.parameters_to_vector(a.parameters()).detach())"),
    "a backward after each DDP forward": (DDP, "opt.zero_grad(); loss_of(ddp(batch())).backward(); ddp(batch()).mean().backward(); opt.step()"),
    "a flag that is set back for the step": (ONE, f"a.requires_grad = True; {TRAIN}; a.requires_grad = False"),
    "a flag beside a real freeze": (f"{BOTH}; b.requires_grad = False; b.requires_grad_(False)", f"loss = loss_of(b(a(batch()))); {UPDATE}"),
    "a masked infinity": (ONE, f"loss = loss_of(a(batch()).masked_fill(torch.eye(5, 4).bool(), -torch.inf).softmax(1)); {UPDATE}"),
    "a skipped NaN": (ONE, "opt.zero_grad(); loss = loss_of(a(batch()) * (float('nan') if i == 2 else 1)); loss.backward(); loss.isfinite() and opt.step()"),
    "a weight of zero at first": (ONE, f"loss = 0.0 * loss_of(a(batch())); {UPDATE}"),
    "a tiny loss": (ONE, f"loss = 1e-9 * loss_of(a(batch())); {UPDATE}"),
    "a warm-up in bfloat16": (f"a.bfloat16(); {ONE}; plan = torch.optim.lr_scheduler.LambdaLR(opt, lambda n: n / 1e5)", f"loss = loss_of(a(batch().bfloat16())); {UPDATE}; plan.step()"),
    "a target network with an optimizer of its own": (GAN, f"loss = loss_of(a(batch()) - b(batch())); {UPDATE}"),
    "gradients that are only measured": (ONE, "opt.zero_grad(); loss_of(a(batch())).backward(); a.weight.grad.square().sum()"),
    "momentum kept in .grad": ("", "loss_of(a(batch())).backward(); [(p.data.sub_(0.01 * p.grad), p.grad.mul_(0.9)) for p in a.parameters()]"),
    "descent that clears through .data": ("w = torch.ones(4, requires_grad=True)", "loss_of(batch() @ w).backward(); w.data -= 0.01 * w.grad.data; w.grad.data.zero_()"),
    "a handed-over gradient zeroed in place": (ONE, "opt.zero_grad(set_to_none=False); loss_of(b(batch())).backward(); a.weight.grad, a.bias.grad = b.weight.grad, b.bias.grad; opt.step()"),
    "features through NumPy, under no_grad": (BOTH, f"with torch.no_grad(): array = a(batch()).numpy(); loss = loss_of(b(torch.from_numpy(array))); {UPDATE}"),
    "a validation loss that is replaced": (ONE, f"{TRAIN}; last = loss_of(a(batch())) if i % 2 == 0 else last"),
}  # fmt: skip


@pytest.fixture
def run(project):
    return lambda setup, body, **options: observe_here(project(loop(setup, body)), **options)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", BUGGY)
def test_a_bug_gets_one_finding_on_its_line(run, name):
    rule, setup, body = BUGGY[name]
    observed = run(setup, body)
    finding = observed.only(rule)
    assert finding.fails and finding.fixes
    assert "# blame" not in setup + body or finding.blame.line == observed.marked("blame"), observed.text


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", CORRECT)
def test_a_look_alike_gets_not_even_a_note(run, name):
    observed = run(*CORRECT[name])
    assert (observed.findings, observed.error) == ((), None), observed.text


@pytest.mark.parametrize(
    ("rule", "setup", "body"),
    [
        ("scheduler-misuse", f"{ONE}; plan = {COSINE}(opt, 4)", f"{TRAIN}; plan.step()"),
        ("no-update", f"{ONE}; plan = torch.optim.lr_scheduler.LambdaLR(opt, lambda n: n / 10)", TRAIN),
        ("no-update", ONE, f"loss = (a(batch()) - 99).relu().mean(); {UPDATE}"),
        (
            "dead-loss-term",
            BOTH,
            f"weights = b(batch()).detach(); loss = loss_of(a(weights) + b(batch())) + weights.abs().mean(); {UPDATE}",
        ),
        (
            "unoptimized-parameter",
            f"{ONE}; a.start = torch.ones(4, requires_grad=True)",
            f"loss = loss_of(a(batch() + a.start)); {UPDATE}",
        ),
        ("unsynced-gradient", DDP, "opt.zero_grad(); with ddp.no_sync(): loss_of(ddp(batch())).backward(); opt.step()"),
    ],
)
def test_where_intent_decides_there_is_only_a_note(run, rule, setup, body):
    assert [(finding.rule, finding.severity) for finding in run(setup, body).findings] == [(rule, "note")]


def test_a_term_has_the_users_name(run):
    body = f"out = a(batch()); parts = {{'fit': loss_of(out), 'kl': out.abs().mean().detach()}}; loss = parts['fit'] + 0.5 * parts['kl']; {UPDATE}"
    assert run(ONE, body).only("dead-loss-term").message.startswith("in loss, parts['kl'] does not train a")


def test_an_error_that_no_rule_explains_is_called_that(run):
    observed = run(ONE, "out = a(batch()); out.register_hook(lambda gradient: 1 / 0); out.sum().backward()")
    assert summary.headline(observed.result).startswith("could not check: out.sum().backward() (train.py:")
    assert summary.headline(observed.result).endswith("raised an error that no rule explains")


def test_a_script_that_catches_the_error_of_every_step_is_stopped(project):
    source = "net = nn.Linear(2, 2)\nwhile True:\n    try: net(torch.ones(2)).detach().sum().backward()\n    except RuntimeError: pass\n"
    assert observe_here(project(source), steps=2).rules == ["detached-loss"]


def test_networks_that_train_themselves_are_not_called_self(project):
    source = """
        class Critic(nn.Linear):
            def learn(self):
                self.opt = getattr(self, "opt", None) or torch.optim.SGD(self.parameters(), 0.1)
                self(torch.ones(2)).sum().backward()
                self.opt.step()
        first, second = Critic(2, 2), Critic(2, 2)
        for _ in range(2):
            first.learn(), second.learn()
    """
    observed = observe_here(project(source))
    assert set(observed.result.steps) == {"first.opt", "second.opt"}
    assert {tensor.name for finding in observed.findings for tensor in finding.tensors} >= {
        "first.weight",
        "second.bias",
    }


def test_the_summary_counts_the_blocks_that_are_printed(run):
    body = "out = b(a(batch())); out.sum().backward(retain_graph=True); other.step(); out.mean().backward(retain_graph=True); loss_of(out).backward()"
    observed = run(GAN, body + "; a.zero_grad(); b.zero_grad(); break")
    assert len(observed.findings) == 2
    assert observed.text.count("error[") == 1
    assert summary.headline(observed.result).startswith("1 error")


def test_a_metric_that_shares_a_term_with_the_loss_is_no_unused_total(check):
    run = check("""
        net = nn.Linear(4, 4)
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
        for real, fake in torch.randn(4, 2, 8, 4):
            real_error, fake_error = (net(real) - real).abs().mean(), (net(fake) - fake).square().mean()
            convergence = real_error + (real_error - fake_error).abs()
            optimizer.zero_grad()
            (real_error - 0.5 * fake_error).backward()
            optimizer.step()
    """)
    assert run.error is None and not run.findings, run.text
