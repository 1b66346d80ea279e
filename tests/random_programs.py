"""Random programs with several networks, losses and optimizers, and every kind of write between their calls."""

import random
from dataclasses import dataclass

import torch
from torch import nn

LOUD_WRITES = ["add_", "slice", "view", "out", "load"]
SILENT_WRITES = ["data", "swap", "numpy", "same", "restore", "beside"]
WIDTH = 4


@dataclass(frozen=True)
class Program:
    """Calling it gives the index and the error of the backward that raised, or else its final state."""

    seed: int
    silent: bool

    def __call__(self, after_backward=lambda parameters: None):
        draw = random.Random(self.seed)
        torch.manual_seed(self.seed)
        nets = [self._network(draw) for _ in range(draw.randint(2, 3))]
        optimizers = [self._optimizer(draw, net) for net in nets]
        parameters = [parameter for net in nets for parameter in net.parameters()]
        backwards = 0
        for _ in range(2):
            values = [torch.randn(3, WIDTH)]
            for net in nets:
                values.append(net(draw.choice(values[-2:])))
            losses = [(draw.choice(values[1:]) * torch.randn(3, WIDTH)).sum() for _ in optimizers]
            actions = [("backward", index) for index in range(len(losses))]
            for index in range(len(optimizers)):
                late = draw.random() < 0.7
                actions.insert(len(actions) if late else actions.index(("backward", index)) + 1, ("step", index))
            if draw.random() < 0.5:
                actions.insert(draw.randrange(len(actions)), ("write", 0))
            for action, index in actions:
                if action == "backward":
                    inputs = list(nets[index].parameters()) if draw.random() < 0.4 else None
                    try:
                        losses[index].backward(retain_graph=True, inputs=inputs)
                    except RuntimeError as error:
                        assert "modified by an inplace operation" in str(error)
                        return backwards, str(error), None
                    backwards += 1
                    after_backward(parameters)
                elif action == "step":
                    optimizers[index].step()
                    optimizers[index].zero_grad()
                else:
                    self._write(draw, draw.choice(nets), draw.choice(values))
        return None, None, [*(parameter.detach() for parameter in parameters), torch.get_rng_state()]

    def _network(self, draw):
        middle = draw.choice([nn.Tanh, nn.Sigmoid, nn.GELU, nn.Identity, lambda: nn.LayerNorm(WIDTH)])
        end = draw.choice([nn.Tanh, nn.Identity, lambda: nn.Dropout(0.2)])
        return nn.Sequential(nn.Linear(WIDTH, WIDTH), middle(), nn.Linear(WIDTH, WIDTH), end())

    def _optimizer(self, draw, net):
        kind = draw.choice([torch.optim.SGD, torch.optim.Adam])
        return kind(net.parameters(), lr=0.05, **({"fused": True} if self.silent else {"foreach": draw.random() < 0.5}))

    def _write(self, draw, net, value):
        target = draw.choice([value, net[0].weight, net[2].weight, net[2].bias])
        with torch.no_grad():
            match draw.choice(SILENT_WRITES if self.silent else LOUD_WRITES):
                case "add_":
                    target += 1
                case "slice":
                    target[0] = 0.5
                case "view":
                    target.view(-1).mul_(2)
                case "out":
                    torch.sin(target.detach(), out=target.detach())
                case "load":
                    net.load_state_dict({name: tensor + 1 for name, tensor in net.state_dict().items()})
                case "data":
                    target.data.add_(0.5)
                case "swap":
                    weight = net[1 if isinstance(net[1], nn.LayerNorm) else 2].weight
                    weight.data = weight.data + 0.5
                case "numpy":
                    target.detach().numpy()[...] += 0.5
                case "same":
                    target.data.copy_(target.data.clone())
                case "restore":
                    kept = target.data.clone()
                    target.data.zero_()
                    target.data.copy_(kept)
                case "beside":
                    net[2].bias.data.add_(0.5)
