"""Small layers of many kinds, healthy and faulty."""

import torch
import torch.nn.functional as F
from kit import Attention, Net, V
from torch import nn
from torch.utils.checkpoint import checkpoint


class Conv(nn.Module):
    def __init__(self, ahead=0, norm=None):
        super().__init__()
        self.conv, self.ahead, self.norm = nn.Conv1d(16, 16, 3), ahead, norm or nn.Identity()

    def forward(self, x):
        return self.norm(self.conv(F.pad(x.mT, (2 - self.ahead, self.ahead)))).mT


class LongConv(nn.Module):
    """By FFT, as in state-space models. Without padding it wraps around."""

    def __init__(self, padded=True):
        super().__init__()
        self.kernel, self.padded = nn.Parameter(torch.randn(64, 16) / 4), padded

    def forward(self, x):
        length = x.shape[1]
        size = length * (1 + self.padded)
        product = torch.fft.rfft(x, size, 1) * torch.fft.rfft(self.kernel[:length], size, 0)
        return torch.fft.irfft(product, size, 1)[:, :length]


class Experts(nn.Module):
    def __init__(self, skips=False):
        super().__init__()
        self.skips = skips
        self.attention, self.router = Attention(), nn.Linear(16, 3)
        self.experts = nn.ModuleList(nn.Linear(16, 16) for _ in range(3))

    def forward(self, x):
        flat = self.attention(x).flatten(0, 1)
        weight, choice = self.router(flat).softmax(-1).max(-1)
        out = torch.zeros_like(flat)
        for i, expert in enumerate(self.experts):
            if not self.skips or (choice == i).any():
                scale = weight[choice == i, None].to(out.dtype)  # CUDA's autocast widens a softmax
                out[choice == i] = expert(flat[choice == i]) * scale
        return out.view_as(x)


class Indexed(nn.Module):
    def __init__(self, size=V):
        super().__init__()
        self.table = nn.Parameter(torch.randn(size, 16))

    def forward(self, ids):
        return self.table[ids]


class ShiftsItself(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(V, 16)

    def forward(self, ids):
        return F.pad(self.embed(ids), (0, 0, 1, -1))


class Seq2Seq(nn.Module):
    def __init__(self, causal=True):
        super().__init__()
        self.embed, self.head, self.causal = nn.Embedding(V, 16), nn.Linear(16, V), causal
        self.body = nn.Transformer(16, 2, 1, 1, 32, batch_first=True)

    def forward(self, inputs):
        source, previous = inputs
        mask = self.body.generate_square_subsequent_mask(previous.shape[1]) if self.causal else None
        return self.head(self.body(self.embed(source), self.embed(previous), tgt_mask=mask))


class FedBoth(Net):
    def forward(self, inputs):
        x = self.embed(inputs[0]) + self.embed(inputs[1])
        return self.head(x + self.mixer(x))


class Checkpointed(nn.Module):
    def __init__(self, inner, **options):
        super().__init__()
        self.inner, self.options = inner, {"use_reentrant": False} | options

    def forward(self, x):
        return checkpoint(self.inner, x, **self.options)
