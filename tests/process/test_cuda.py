"""On a GPU the engine runs backward on threads of its own, which have no user stack and none of our thread state."""

import threading

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import graphcheck

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def gan(run_critic, **options):
    gen, critic = nn.Linear(4, 4).cuda(), nn.Linear(4, 1).cuda()
    critic_opt = torch.optim.Adam(critic.parameters(), **options)
    fake, threads = gen(torch.randn(3, 4, device="cuda")), []
    gen_loss = run_critic(critic, fake).mean()
    gen_loss.register_hook(lambda _: threads.append(threading.get_ident()))
    critic(fake.detach()).mean().backward()
    critic_opt.step()
    gen_loss.backward()
    assert threads != [threading.get_ident()]


def test_a_conflict_raises_with_names_and_lines():
    with pytest.raises(RuntimeError, match="inplace operation") as raised, graphcheck.watch() as report:
        gan(lambda critic, fake: critic(fake))
    (finding,) = report.findings
    assert (finding.optimizer, finding.tensors[0].name, finding.use.file) == ("critic_opt", "critic.weight", __file__)
    assert "step-before-backward" in raised.value.__notes__[0]


def test_a_fused_step_is_found():
    with graphcheck.watch() as report:
        gan(lambda critic, fake: critic(fake), fused=True)
    assert [(finding.rule, finding.silent) for finding in report.findings] == [("step-before-backward", True)]


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_stale_recomputation_is_found(reentrant):
    with graphcheck.watch() as report:
        gan(lambda critic, fake: checkpoint(lambda x: critic(x).tanh(), fake, use_reentrant=reentrant))
    assert [finding.rule for finding in report.findings] == ["stale-recompute"]


def test_offloading_makes_a_copy_and_so_is_safe():
    def offloaded(critic, fake):
        with torch.autograd.graph.save_on_cpu():
            return critic(fake)

    with graphcheck.watch() as report:
        gan(offloaded)
    assert report.findings == []


def test_nothing_is_remapped(project, graphcheck_run):
    project("x = torch.ones(2, device='cuda', requires_grad=True); assert x.is_cuda; x.exp().sum().backward()")
    ran = graphcheck_run("train.py")
    assert ran.status == 0 and "ran on the CPU" not in ran.err
