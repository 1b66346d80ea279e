"""An overwrite that a comment suppresses, and a needless retain_graph that the table ignores."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

for _ in range(6):
    hidden = model(torch.randn(2, 4)).tanh()
    loss = hidden.sum()
    hidden.data.mul_(2)  # graphcheck: ignore[inplace-overwrite]
    optimizer.zero_grad()
    loss.backward(retain_graph=True)
    optimizer.step()
