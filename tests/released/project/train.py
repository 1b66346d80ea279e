"""A step that comes before a backward which needs its weights."""

import torch
from torch import nn

torch.manual_seed(0)
encoder, decoder = nn.Linear(4, 4), nn.Linear(4, 4)
opt_enc = torch.optim.SGD(encoder.parameters(), lr=0.1)
opt_dec = torch.optim.SGD(decoder.parameters(), lr=0.1)

for _ in range(6):
    output = decoder(encoder(torch.randn(2, 4)))
    opt_dec.zero_grad()
    output.square().mean().backward(retain_graph=True)
    opt_dec.step()
    opt_enc.zero_grad()
    output.abs().mean().backward()
    opt_enc.step()
