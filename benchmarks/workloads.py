"""Correct training loops. As a script, it runs one and prints the peak memory in MB.

`mlp` and `gru` are bound by the cost per op, `convgan` and `transformer` by arithmetic, and `large` fills 2 GB with its
weights and activations. The size is the number of time steps of `gru`, and so the size of its graph.
"""

import argparse
import resource
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import nn

Step = Callable[[], None]


def update(optimizer: torch.optim.Optimizer, loss: torch.Tensor) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def mlp(_: int) -> Step:
    net = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    optimizer = torch.optim.Adam(net.parameters())
    x, y = torch.randn(32, 32), torch.randint(10, (32,))
    return lambda: update(optimizer, F.cross_entropy(net(x), y))


def tiny(_: int) -> Step:
    weight = nn.Parameter(torch.ones(4))
    optimizer = torch.optim.SGD([weight], lr=1e-7)
    return lambda: update(optimizer, weight.square().sum())


def gru(size: int) -> Step:
    cell = nn.GRUCell(16, 32)
    optimizer = torch.optim.Adam(cell.parameters())
    inputs = torch.randn(size, 8, 16)

    def step() -> None:
        hidden = torch.zeros(8, 32)
        for x in inputs:
            hidden = cell(x, hidden)
        update(optimizer, hidden.pow(2).mean())

    return step


def convgan(_: int) -> Step:
    def up(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.ConvTranspose2d(inputs, outputs, 4, 2, 1), nn.BatchNorm2d(outputs), nn.ReLU(True)]

    def down(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 4, 2, 1), nn.BatchNorm2d(outputs), nn.LeakyReLU(0.2, True)]

    generator = nn.Sequential(*up(32, 64), *up(64, 32), nn.ConvTranspose2d(32, 3, 4, 2, 1), nn.Tanh())
    critic = nn.Sequential(*down(3, 32), *down(32, 64), nn.Conv2d(64, 1, 8))
    opt_g, opt_d = torch.optim.Adam(generator.parameters()), torch.optim.Adam(critic.parameters())
    real = torch.randn(16, 3, 32, 32)

    def step() -> None:
        fake = generator(torch.randn(16, 32, 4, 4))
        update(opt_d, F.softplus(-critic(real)).mean() + F.softplus(critic(fake.detach())).mean())
        update(opt_g, F.softplus(-critic(fake)).mean())

    return step


def transformer(_: int) -> Step:
    layer = nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
    net = nn.TransformerEncoder(layer, 3, enable_nested_tensor=False)
    optimizer = torch.optim.AdamW(net.parameters())
    x = torch.randn(8, 64, 128)
    return lambda: update(optimizer, net(x).pow(2).mean())


def large(_: int) -> Step:
    wide = nn.Sequential(*(layer for _ in range(12) for layer in (nn.Linear(4096, 4096), nn.ReLU())))  # 0.8 GB
    narrow = nn.Sequential(*(layer for _ in range(12) for layer in (nn.Linear(16, 16), nn.Tanh())))  # keeps 1.2 GB
    optimizer = torch.optim.SGD([*wide.parameters(), *narrow.parameters()], lr=0.01)
    few, many = torch.randn(4, 4096), torch.randn(1_600_000, 16)
    return lambda: update(optimizer, wide(few).mean() + narrow(many).mean())


WORKLOADS = {workload.__name__: workload for workload in (mlp, tiny, gru, convgan, transformer, large)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=WORKLOADS)
    parser.add_argument("--steps", type=int, default=40)
    options = parser.parse_args()

    torch.set_num_threads(1)
    torch.manual_seed(0)
    step = WORKLOADS[options.name](50)
    for _ in range(options.steps):
        step()
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
