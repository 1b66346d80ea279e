"""What only a comparison of the ranks shows, and the correct programs that look most like it."""

import textwrap

import pytest

from graphcheck.agent.torch_api import internals
from tests.ranks import observe_ranks

pytestmark = pytest.mark.skipif(not internals.COLLECTIVES_REACH_MODES, reason="needs torch 2.7")

PROGRAM = """
import contextlib, copy, time, torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed({seed})
net = nn.Sequential(nn.Linear(4, 6), {layer}, nn.Linear(6, 1))
{wrap}
{extra}
opt = torch.optim.{optimizer}
{setup}
for epoch in range({epochs}):
{epoch}
    for step, x in enumerate({data}):{loop}
        opt.zero_grad()
{forward}
{edit}
{step}
{after}
{end}
time.sleep(0.1)
"""
DEFAULTS = {
    "seed": "rank",
    "layer": "nn.Tanh()",
    "wrap": "model = DDP(net)",
    "optimizer": "SGD(model.parameters(), lr=0.05, momentum=0.9)",
    "epochs": "1",
    "data": "torch.randn(5, 8, 4)",
    "forward": "loss = F.mse_loss(model(x), 3 * x[:, :1]); loss.backward()",
    "step": "opt.step()",
    **dict.fromkeys(("extra", "setup", "epoch", "loop", "edit", "after", "end"), ""),
}
DEPTHS = {"epoch": 1, "forward": 2, "edit": 2, "step": 2, "after": 2}
BY_HAND = "for p in net.parameters():\n    dist.all_reduce(p.grad)  # averages\n    p.grad /= world"
FLAT = """
flat = torch.cat([p.grad.view(-1) for p in net.parameters()])
dist.all_reduce(flat)  # averages
for p, part in zip(net.parameters(), flat.split([p.numel() for p in net.parameters()])):
    p.grad.copy_(part.view_as(p) / world)
"""
SAME_START = "model = net; torch.manual_seed(1 + rank)"
NO_SYNC = "with model.no_sync():\n    F.mse_loss(model(x), x[:, :1]).backward()  # blame"
SAMPLES = "data = torch.randn(48, 4, generator=torch.Generator().manual_seed(0))\n"
SAMPLED = SAMPLES + "sampler = DistributedSampler(data)\nloader = DataLoader(data, 8, sampler=sampler)"
SUM_OVER_RANKS = """
class Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx, part):
        dist.all_reduce(total := part.clone(), group=pair)
        return total
    @staticmethod
    def backward(ctx, gradient):
        return gradient
"""


@pytest.fixture
def ranks(project):
    def run(count=2, **parts):
        parts = DEFAULTS | parts
        parts |= {name: textwrap.indent(parts[name].strip("\n"), "    " * depth) for name, depth in DEPTHS.items()}
        return observe_ranks(project(PROGRAM.format(**parts)), count)

    return run


DIVERGING = {
    "a clip on one rank": (
        {"edit": "if rank == 0 and step >= 2:\n    nn.utils.clip_grad_norm_(net.parameters(), 0.01)  # blame"},
        ("began in step 3", "changes the gradient on rank 0, but not on rank 1"),
    ),
    "a clip on the last of four": (
        {"count": 4, "edit": "if rank == 3:\n    nn.utils.clip_grad_value_(net.parameters(), 0.001)  # blame"},
        ("between ranks 0 and 3", "on rank 3, but not on rank 0"),
    ),
    "noise before a clip": (
        {
            "edit": "net[0].bias.grad.add_(0.1 * torch.randn(6))  # blame\n"
            "nn.utils.clip_grad_value_(net.parameters(), 0.5)"
        },
        ("net.0.bias differs", "differently on each rank"),
    ),
    "a clip on one rank, in a closure": (
        {
            "setup": "def closure():\n    model(x).square().mean().backward()\n"
            "    rank or nn.utils.clip_grad_norm_(net.parameters(), 0.01)  # blame",
            "forward": "",
            "step": "opt.step(closure)",
        },
        ("changes the gradient on rank 0",),
    ),
    "a scheduler on one rank": (
        {
            "setup": "schedule = torch.optim.lr_scheduler.ExponentialLR(opt, 0.5)",
            "after": "if rank == 0:\n    schedule.step()  # blame",
        },
        ("began in step 2", "lr is 0.025 on rank 0 and 0.05 on rank 1"),
    ),
    "a plateau of the local loss": (
        {
            "setup": "schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(opt, patience=0)",
            "after": "schedule.step(1 + step * (rank - 0.5))  # blame",
        },
        ("lr is 0.05 on rank 0 and 0.005 on rank 1",),
    ),
    "a rate set by hand": (
        {"after": "if rank == 0:\n    opt.param_groups[0]['lr'] *= 0.5  # blame"},
        ("lr is 0.025 on rank 0",),
    ),
    "a checkpoint loaded on one rank": (
        {"setup": "if rank == 0:\n    net[2].load_state_dict(nn.Linear(6, 1).state_dict())  # blame"},
        ("net.2 differs", "before the first step"),
    ),
    "a layer made anew later": (
        {"after": "if step == 1:\n    nn.init.normal_(net[0].weight)  # blame"},
        ("began after step 2", "differently on each rank"),
    ),
    "a step left out": ({"step": "if rank == 0 or step != 1:\n    opt.step()  # blame"}, ("steps on rank 0, but not",)),
    "a state on one rank": (
        {
            "setup": "if rank == 0: opt.state[net[0].bias]['momentum_buffer'] = torch.ones(6)",
            "step": "opt.step()  # blame",
        },
        ("began in step 1", "from the same gradient and learning rate"),
    ),
    "no broadcast": (
        {"wrap": "model = net", "edit": BY_HAND.replace("averages", "blame")},
        ("start with different weights",),
    ),
    "no broadcast, flat": (
        {"wrap": "model = net", "edit": FLAT.replace("averages", "blame")},
        ("start with different weights",),
    ),
    "by hand, and a clip": (
        {
            "seed": "0",
            "wrap": SAME_START,
            "edit": BY_HAND + "\nif rank:\n    nn.utils.clip_grad_norm_(net.parameters(), 0.01)  # blame",
        },
        ("began in step 1",),
    ),
    "a temperature beside the model": (
        {
            "extra": "scale = nn.Parameter(torch.ones(()))",
            "optimizer": "SGD([*model.parameters(), scale], lr=0.05)  # blame",
            "forward": "F.mse_loss(scale * model(x), x[:, :1]).backward()",
        },
        ("scale differs", "no DDP averages"),
    ),
    "late, after the first rounds": (
        {
            "data": "torch.randn(60, 8, 4)",
            "edit": "if rank == 0 and step == 37:\n    nn.utils.clip_grad_norm_(net.parameters(), 0.001)  # blame",
        },
        ("began between steps 32 and 39",),
    ),
}


@pytest.mark.parametrize("name", DIVERGING)
def test_the_first_difference_is_blamed(ranks, name):
    parts, words = DIVERGING[name]
    observed = ranks(**parts)
    assert observed.only("ranks-diverge").blame.line == observed.marked("blame"), observed.text
    assert all(word in observed.text for word in words), observed.text


def test_the_values_in_the_report_are_those_of_plain_pytorch(ranks):
    observed = ranks(
        setup="with torch.no_grad(): net[0].weight[1, 2] = 0.25 + rank",
        optimizer="SGD(net[2].parameters(), lr=0.05)",
    )
    assert "net.0.weight[1, 2] was 0.25 on rank 0 and 1.25 on rank 1" in observed.text


UNSYNCED = {
    "no_sync on every step": {"forward": NO_SYNC, "after": "dist.all_reduce(torch.ones(()))"},
    "a conversion after the wrapping": {"extra": "model.double()  # blame", "data": "torch.randn(5, 8, 4).double()"},
    "the module, in a helper": {
        "setup": "def loss_of(x):\n    out = model.module(x)  # blame\n    return F.mse_loss(out, x[:, :1])",
        "forward": "loss_of(x).backward()",
    },
    "a method of the module, in a helper": {
        "wrap": "class Net(nn.Sequential):\n    def predict(self, x):\n        return self(x)\nmodel = DDP(Net(net))",
        "setup": "def loss_of(x):\n    out = model.module.predict(x)  # blame\n    return F.mse_loss(out, x[:, :1])",
        "forward": "loss_of(x).backward()",
    },
}


@pytest.mark.parametrize("name", UNSYNCED)
def test_gradient_that_is_not_averaged_is_an_error(ranks, name):
    observed = ranks(**UNSYNCED[name])
    finding = observed.only("unsynced-gradient")
    assert (finding.severity, finding.blame.line) == ("error", observed.marked("blame")), observed.text


UNSAMPLED = SAMPLES + "loader = DataLoader(data, 8)  # blame"
REPEATING = {
    "one seed": {"seed": "0", "forward": "F.mse_loss(model(x), x[:, :1]).backward()  # blame"},
    "no sampler, on four ranks": {"count": 4, "setup": UNSAMPLED, "data": "loader"},
    "no sampler, with dropout": {"layer": "nn.Dropout(0.2)", "setup": UNSAMPLED, "data": "loader"},
    "no sampler, with noise on the input": {
        "setup": UNSAMPLED,
        "data": "loader",
        "forward": "F.mse_loss(model(x + 0.1 * torch.randn_like(x)), x[:, :1]).backward()",
    },
    "by hand": {"seed": "0", "wrap": "model = net", "edit": BY_HAND.replace("averages", "blame")},
    "no set_epoch": {"setup": SAMPLED, "data": "loader", "epochs": "2", "loop": "  # blame"},
    "set_epoch(0)": {
        "setup": SAMPLED,
        "epoch": "sampler.set_epoch(0)",
        "data": "loader",
        "epochs": "2",
        "loop": "  # blame",
    },
    "a new sampler each epoch": {
        "setup": SAMPLES,
        "data": "DataLoader(data, 8, sampler=DistributedSampler(data))",
        "epochs": "2",
        "loop": "  # blame",
    },
}


@pytest.mark.parametrize("name", REPEATING)
def test_repeated_data(ranks, name):
    observed = ranks(**REPEATING[name])
    finding = observed.only("repeated-data")
    assert finding.blame.line == observed.marked("blame"), observed.text
    assert finding.ranks == tuple(range(REPEATING[name].get("count", 2)))


MISMATCHES = {
    "a barrier on one rank": (
        {"after": "if rank == 0:\n    dist.barrier()  # blame"},
        "rank 0 is in barrier, while rank 1 is in",
    ),
    "an all_reduce on one of four": (
        {"count": 4, "after": "if rank == 2 and step == 2:\n    dist.all_reduce(loss.detach())  # blame"},
        "rank 2 is in all_reduce",
    ),
    "validation through DDP on one rank": (
        {
            "layer": "nn.BatchNorm1d(6)",
            "after": "if rank == 0 and step == 2:\n    with torch.no_grad():\n        model(x)  # blame\n"
            "dist.barrier()",
        },
        "call the wrapper's .module",
    ),
    "one batch more": (
        {"data": "torch.randn(4 + rank, 8, 4)", "forward": "F.mse_loss(model(x), x[:, :1]).backward()  # blame"},
        "rank 0 has finished",
    ),
    "one batch more, and a barrier": (
        {"data": "torch.randn(4 + rank, 8, 4)", "end": "dist.barrier()  # blame"},
        "same number of batches",
    ),
    "two sizes": ({"after": "dist.all_reduce(torch.ones(4 + 400 * rank))  # blame"}, "all_reduce of 1,616 bytes"),
    "both receive first": ({"end": "dist.recv(torch.ones(2), 1 - rank)  # blame"}, "ranks 0 and 1 wait for each other"),
    "two groups": (
        {"setup": "other = dist.new_group()", "end": "if rank:\n    dist.barrier(other)  # blame\ndist.barrier()"},
        "rank 1 waits, while rank 0 waits",
    ),
}


@pytest.mark.parametrize("name", MISMATCHES)
def test_collective_mismatch(ranks, name):
    parts, words = MISMATCHES[name]
    observed = ranks(**parts)
    assert observed.only("collective-mismatch").blame.line == observed.marked("blame"), observed.text
    assert words in observed.text


def test_a_rank_that_is_killed_in_its_backward_is_no_mismatch(ranks):
    hook = "import os; rank and net[0].bias.register_hook(lambda _: os._exit(9) if step == 2 else None)"
    observed = ranks(seed="0", wrap=SAME_START, edit=BY_HAND, setup=hook)
    assert ("exit status 9" in observed.error, observed.rules) == (True, [])


def test_a_rank_that_crashes_is_no_mismatch(ranks):
    observed = ranks(
        after="if rank and step == 2:\n    try:\n        1 / 0\n    finally:\n        dist.destroy_process_group()"
    )
    assert "ZeroDivisionError" in observed.error
    assert observed.rules == []


GATHER = """
class Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx, part):
        dist.all_gather(parts := [torch.zeros_like(part) for _ in range(world)], part)
        return torch.cat(parts)
    @staticmethod
    def backward(ctx, gradient):
        {}
        return gradient.chunk(world)[rank]  # blame
"""
PLAIN_GATHER = "z = model(x)\ndist.all_gather(parts := [torch.zeros_like(z) for _ in range(world)], z)  # blame\n"
OWN_LOSS = "z = model(x)\n(z @ Gather.apply(z).T).logsumexp(1).mean().backward()"
TWO_TERMS = "keys = torch.cat(parts)\n((z @ keys.T).logsumexp(1).mean() + (1 - keys.std()).square()).backward()"


def test_a_gather_that_drops_the_other_ranks_gradients(ranks):
    observed = ranks(extra=GATHER.format(""), forward=OWN_LOSS)
    assert observed.only("wrong-backward").blame.line == observed.marked("blame"), observed.text


def test_a_term_on_what_all_gather_gives_is_dead(ranks):
    observed = ranks(forward=PLAIN_GATHER + TWO_TERMS)
    assert observed.only("dead-loss-term").blame.line == observed.marked("blame"), observed.text
    assert "torch.distributed.nn.all_gather" in observed.text


SAM = """
with model.no_sync():
    F.mse_loss(model(x), x[:, :1]).backward()
with torch.no_grad():
    start = [p.clone() for p in net.parameters()]
    moves = [0.05 * p.grad / p.grad.norm() for p in net.parameters()]
    for p, move in zip(net.parameters(), moves):
        p.add_(move)
opt.zero_grad()
F.mse_loss(model(x), x[:, :1]).backward()
with torch.no_grad():
    for i, p in enumerate(net.parameters()):
        {}
"""
MESH = """
import torch.distributed.fsdp, torch.distributed.tensor.parallel as tp
mesh = dist.device_mesh.init_device_mesh("cpu", (world,))
"""
POST_LOCAL = """
from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import PostLocalSGDState, post_localSGD_hook
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
model.register_comm_hook(PostLocalSGDState(None, dist.new_subgroups(1)[0], 2), post_localSGD_hook)
averager = PeriodicModelAverager(period=50, warmup_steps=2)
"""
CORRECT = {
    "batch norm, a clip and a scheduler": {
        "layer": "nn.BatchNorm1d(6)",
        "setup": "schedule = torch.optim.lr_scheduler.ExponentialLR(opt, 0.5)",
        "edit": "nn.utils.clip_grad_norm_(net.parameters(), 0.1)",
        "after": "schedule.step(); dist.all_reduce(torch.stack([loss.detach(), x.mean()]))",
    },
    "a norm that one rank logs": {"edit": "if rank == 0:\n    nn.utils.clip_grad_norm_(net.parameters(), 1e9)"},
    "other weights while one rank validates": {
        "after": "if rank == 0:\n    kept = copy.deepcopy(net.state_dict())\n"
        "    net.load_state_dict({k: v / 2 for k, v in kept.items()})\n    net.load_state_dict(kept)"
    },
    "one rank steps and broadcasts": {
        "step": "if rank == 0:\n    opt.step()\nfor p in net.parameters():\n    dist.broadcast(p.data, 0)",
        "optimizer": "SGD(model.parameters(), lr=0.05) if rank == 0 else net",
    },
    "loaded on one rank before the wrapping": {
        "wrap": "if rank == 0:\n    nn.init.normal_(net[0].weight)\nmodel = DDP(net)"
    },
    "accumulation": {"forward": NO_SYNC + "\nF.mse_loss(model(-x), -x[:, :1]).backward()"},
    "by hand": {"seed": "0", "wrap": SAME_START, "edit": BY_HAND},
    "by hand, flat, on four": {"count": 4, "seed": "0", "wrap": SAME_START, "edit": FLAT},
    "a temperature averaged by hand": {
        "extra": "scale = nn.Parameter(torch.ones(()))",
        "optimizer": "SGD([*model.parameters(), scale], lr=0.05)",
        "forward": "F.mse_loss(scale * model(x), x[:, :1]).backward()\ndist.all_reduce(scale.grad)",
    },
    "local SGD that logs the mean gradient": {
        "seed": "0",
        "wrap": SAME_START,
        "edit": "dist.all_reduce(torch.cat([p.grad.view(-1) for p in net.parameters()]))",
    },
    "local SGD under no_sync": {
        "forward": NO_SYNC,
        "after": "if step % 50 == 49:\n    for p in net.parameters():\n"
        "        dist.all_reduce(p.data, dist.ReduceOp.AVG)",
    },
    "a library's local SGD": {
        "setup": "from accelerate.local_sgd import LocalSGD\n"
        "from types import SimpleNamespace\n"
        "local = LocalSGD(SimpleNamespace(distributed_type='MULTI_CPU'), model, 64).__enter__()",
        "after": "local.step()",
    },
    "post-local SGD": {
        "setup": POST_LOCAL,
        "data": "torch.randn(8, 8, 4)",
        "after": "averager.average_parameters(net.parameters())",
    },
    "ZeRO": {
        "setup": "from torch.distributed.optim import ZeroRedundancyOptimizer as Zero\n"
        "opt = Zero(model.parameters(), torch.optim.Adam, lr=0.01)",
        "optimizer": "SGD",
    },
    "tensor and data parallel, on four": {
        "count": 4,
        "extra": SUM_OVER_RANKS + "torch.manual_seed(rank // 2)",
        "wrap": "pair, _ = dist.new_subgroups(2)\n"
        "model = DDP(net, process_group=[dist.new_group([0, 2]), dist.new_group([1, 3])][rank % 2])",
        "forward": "F.mse_loss(Sum.apply(model(x)), x[:, :1]).backward()",
    },
    "a head that is split beside the model": {
        "extra": SUM_OVER_RANKS + "pair = None\nhead = nn.Linear(1, 1)",
        "optimizer": "SGD([*model.parameters(), *head.parameters()], lr=0.05)",
        "forward": "F.mse_loss(Sum.apply(head(model(x))), x[:, :1]).backward()",
    },
    "experts that DDP is told to leave": {
        "wrap": "DDP._set_params_and_buffers_to_ignore_for_model(net, ['2.weight', '2.bias'])\nmodel = DDP(net)"
    },
    "uneven inputs under Join": {
        "setup": "joined = contextlib.ExitStack()\njoined.enter_context(model.join())",
        "data": "torch.randn(3 + 2 * rank, 8, 4)",
        "end": "joined.close()",
    },
    "each rank slices the batch": {
        "setup": SAMPLES,
        "layer": "nn.Dropout(0.2)",
        "data": "(x[rank::world] for x in DataLoader(data, 8))",
    },
    "each rank takes every other batch": {
        "setup": SAMPLES,
        "data": "(x for i, x in enumerate(DataLoader(data, 4)) if i % world == rank)",
    },
    "each rank takes its part of the loss": {
        "seed": "0",
        "forward": "F.mse_loss(model(x)[rank::world], x[rank::world, :1]).backward()",
    },
    "one fixed input": {"seed": "0", "data": "[torch.randn(8, 4)] * 5"},
    "set_epoch at the end, and a validation without": {
        "setup": SAMPLED + "\nheld_out = DataLoader(data, 8, sampler=DistributedSampler(data))",
        "epoch": "sum(batch.sum() for batch in held_out)",
        "data": "loader",
        "epochs": "3",
        "after": "sampler.set_epoch(epoch + 1)",
    },
    "a sampler that does not shuffle": {
        "setup": SAMPLED.replace("Sampler(data)", "Sampler(data, shuffle=False)"),
        "data": "loader",
        "epochs": "2",
    },
    "a gather that adds its gradients up": {
        "extra": GATHER.format("dist.all_reduce(gradient := gradient.clone())"),
        "forward": OWN_LOSS,
    },
    "a gather for one loss on all ranks": {
        "extra": GATHER.format(""),
        "forward": "(1 - Gather.apply(model(x)).std()).square().backward()",
    },
    "a gather of which each rank uses its own part": {
        "extra": GATHER.format(""),
        "forward": "F.mse_loss(Gather.apply(model(x)).chunk(world)[rank], x[:, :1]).backward()",
    },
    "gathered keys, with the own part put back": {"forward": PLAIN_GATHER + "parts[rank] = z\n" + TWO_TERMS},
    "gathered keys as constants": {"forward": PLAIN_GATHER + "(z @ torch.cat(parts).T).logsumexp(1).mean().backward()"},
    "SAM, with each rank's own move": {"forward": SAM.format("p.data = start[i]")},
    "SAM that subtracts its move": {"forward": SAM.format("p.sub_(moves[i])"), "data": "torch.randn(30, 8, 4)"},
    "sharded, on four": {"count": 4, "wrap": MESH + "model = dist.fsdp.fully_shard(net, mesh=mesh)"},
    "split by DTensor": {
        "seed": "0",
        "wrap": MESH
        + "model = tp.parallelize_module(net, mesh, {'0': tp.ColwiseParallel(), '2': tp.RowwiseParallel()})",
    },
    "a slow rank": {"after": "if rank == 0 and step == 2:\n    time.sleep(3.5)\ndist.barrier()"},
    "messages between two of four, and a slow one": {
        "count": 4,
        "after": "if rank < 2:\n    (dist.send if rank else dist.recv)(torch.ones(2), 1 - rank)\n"
        "dist.barrier()\n"
        "if rank == 3 and step == 2:\n    time.sleep(3.5)",
    },
    "the same collective from two lines": {
        "after": "if rank:\n    dist.broadcast_object_list([None], 0)\nelse:\n"
        "    dist.broadcast_object_list(['x' * 99], 0)\n"
        "time.sleep(3 * (step == 3 and rank))"
    },
}


@pytest.mark.parametrize("name", CORRECT)
def test_a_correct_program_raises_no_alarm(ranks, name):
    if "accelerate" in CORRECT[name].get("setup", ""):
        pytest.importorskip("accelerate")
    observed = ranks(**CORRECT[name])
    observed.assert_clean()
    assert observed.result.backwards
