"""A convolutional VAE-GAN with one RMSprop optimizer per network."""

import torch
from torch import nn, optim

torch.manual_seed(0)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(3, 8, 5, 2, 2), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten())
        self.mean = nn.Linear(8 * 4 * 4, 6)
        self.logvar = nn.Linear(8 * 4 * 4, 6)

    def forward(self, images):
        hidden = self.features(images)
        return self.mean(hidden), self.logvar(hidden)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.expand = nn.Sequential(nn.Linear(6, 8 * 4 * 4), nn.ReLU(), nn.Unflatten(1, (8, 4, 4)))
        self.upsample = nn.ConvTranspose2d(8, 32, 4, 2, 1)
        self.to_image = nn.ConvTranspose2d(32, 3, 5, 1, 2)

    def forward(self, code):
        return self.to_image(self.upsample(self.expand(code)).relu()).tanh()


class Generator(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = Encoder()
        self.decoder = Decoder()

    def forward(self, images):
        mean, logvar = self.encoder(images)
        code = mean + logvar.mul(0.5).exp_() * torch.randn_like(mean)
        return mean, logvar, self.decoder(code)


class Discriminator(nn.Module):
    def __init__(self):
        super().__init__()
        self.from_image = nn.Conv2d(3, 32, 5, 1, 2)
        self.summary = nn.Sequential(nn.LeakyReLU(0.2), nn.Flatten(), nn.Linear(32 * 8 * 8, 16), nn.LeakyReLU(0.2))
        self.verdict = nn.Sequential(nn.Linear(16, 1), nn.Sigmoid(), nn.Flatten(0))

    def features(self, images):
        return self.summary(self.from_image(images))

    def forward(self, images):
        return self.verdict(self.features(images))


G, D = Generator(), Discriminator()
opt_enc = optim.RMSprop(G.encoder.parameters(), lr=3e-3)
opt_dec = optim.RMSprop(G.decoder.parameters(), lr=3e-3)
opt_dis = optim.RMSprop(D.parameters(), lr=3e-4)
bce = nn.BCELoss()
ones, zeros = torch.ones(4), torch.zeros(4)

for _ in range(4):
    real = torch.rand(4, 3, 8, 8) * 2 - 1
    mean, logvar, rebuilt = G(real)
    sampled = G.decoder(torch.randn(4, 6))

    dis_loss = bce(D(real), ones) + bce(D(rebuilt), zeros) + bce(D(sampled), zeros)
    opt_dis.zero_grad()
    dis_loss.backward(retain_graph=True)
    opt_dis.step()

    fool_loss = -(bce(D(real), ones) + bce(D(rebuilt), zeros) + bce(D(sampled), zeros))
    feature_loss = (D.features(rebuilt) - D.features(real)).pow(2).mean()
    dec_loss = 15 * feature_loss + fool_loss
    opt_dec.zero_grad()
    dec_loss.backward(retain_graph=True)
    opt_dec.step()

    prior_loss = -0.5 * (1 + logvar - mean.pow(2) - logvar.exp()).mean()
    enc_loss = prior_loss + 5 * feature_loss
    opt_enc.zero_grad()
    enc_loss.backward()
    opt_enc.step()
