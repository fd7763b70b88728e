"""Parts from which the faulty and the healthy runs are built."""

import copy
from functools import cache, partial
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from kit import (
    EOS,
    MASK,
    Attention,
    Module,
    Net,
    Recurrent,
    V,
    blocks,
    cross_entropy,
    on_labels,
    on_pairs,
    pairs,
)
from networks import Conv, Seq2Seq
from torch import nn
from torch.utils.checkpoint import create_selective_checkpoint_contexts

from ppl_callbacks import record_logits


def net(mixer=None, **parts):
    built = Net(mixer)
    for name, part in parts.items():
        setattr(built, name, part)
    return built


def changed(built, change):
    with torch.no_grad():
        change(built)
    return built


def unmasked():
    return Attention(mask=lambda allowed: allowed)


def zero_head(built):
    return changed(built, lambda n: (n.head.weight.zero_(), n.head.bias.zero_()))


def frozen(built):
    return changed(built, lambda n: n.embed.requires_grad_(False))


def with_loss(loss, built=None, batches=None):
    return Module(built, on_pairs(loss), batches)


def mapped(change, batches=None):
    return [change(*batch) for batch in batches or pairs()]


def labelled(change, batches):
    return Module(Net(Recurrent()), on_labels, [b | {"labels": change(b)} for b in batches])


def masked_lm(labels):
    batches = []
    for ids in blocks(length=40):
        chosen, dice = torch.rand(ids.shape) < 0.2, torch.rand(ids.shape)
        batches.append((ids.masked_fill(chosen & (dice < 0.8), MASK), labels(ids, chosen)))
    return Module(Net(Recurrent(both_ways=True)), batches=batches)


def denoising(causal=True):
    noisy = lambda y: y.masked_fill(torch.rand(y.shape) < 0.05, MASK)  # noqa: E731
    return Module(Seq2Seq(causal), batches=mapped(lambda x, y: ((noisy(y), x), y)))


def dna(shift=1):
    ids = (torch.rand(4, 4, 65) < 0.25).cumsum(-1) % 4
    built = Net(Conv(), vocab=4)
    built.head.weight = built.embed.weight
    nn.init.normal_(built.embed.weight, std=0.1)
    return Module(built, batches=[(b[:, :-1], b[:, shift : 64 + shift]) for b in ids])


def prefix_mask(allowed):
    return allowed.tril().index_fill(1, torch.arange(10, device=allowed.device), True)


def trained():
    return copy.deepcopy(_trained())


@cache
def _trained():
    module = Module(Net(Recurrent()), batches=pairs(2), lr=0.03)
    optimizer = module.configure_optimizers()
    for x, y in module.batches[:1] * 40:
        optimizer.zero_grad()
        cross_entropy(module.net(x), y).backward()
        optimizer.step()
    optimizer.zero_grad()
    return module.net


def time_major(mixer):
    return Module(Net(mixer), batches=mapped(lambda x, y: (x.T.contiguous(), y.T.contiguous())))


def picked(z, y):
    keep = y % 3 > 0
    return F.cross_entropy(z[keep], y[keep])


def recorded(z, y):
    record_logits(z, y)
    return -z.log_softmax(-1).gather(-1, y[..., None]).mean()


def by_time_chunks(z, y):
    return sum(map(cross_entropy, z.chunk(3, 1), y.chunk(3, 1))) / 3


class Tokenizer(SimpleNamespace):
    """Stands for the three facts that the check reads of a tokenizer."""

    convert_ids_to_tokens = None

    def __len__(self):
        return self.size


def tokenizer(size=V, pad=None, bos=None):
    ids = {"eos_token_id": EOS, "pad_token_id": pad, "bos_token_id": bos}
    return {"tokenizer": Tokenizer(size=size, **ids)}


def block_mask(allowed):
    block = torch.arange(len(allowed), device=allowed.device) // 4
    return block[:, None] >= block


class MasksPadding(Net):
    def forward(self, ids, real):
        self.mixer.mask = lambda allowed: (
            (allowed.tril() & real[:, None, None]) | allowed.tril().triu()
        )
        return super().forward(ids)


def step_with_mask(module, batch):
    logits = module.net(batch["input_ids"], batch["attention_mask"].bool())
    return cross_entropy(logits[:, :-1], batch["labels"][:, 1:])


def packed(name, apart=False):
    """Rows of two documents, whose boundary the batch declares under this name."""
    second = (torch.arange(25) >= 11).long().expand(4, -1)
    declared = {
        "position_ids": torch.arange(25) - 11 * second,
        "cu_seqlens": torch.tensor([0, 11, 25, 100]),
    }
    same = second[0][:, None] == second[0]
    mixer = Attention(mask=lambda allowed: allowed.tril() & (same.to(allowed.device) | (not apart)))
    batches = [{"input_ids": x, "labels": x, name: declared.get(name, second)} for x in blocks()]
    return Module(Net(mixer), on_labels, batches)


def starting_with(opening, prompt=0):
    rows = [torch.cat([torch.tensor(opening).expand(4, -1), x], 1) for x in blocks()]
    batches = [
        {"input_ids": x, "labels": x.index_fill(1, torch.arange(prompt), -100)} for x in rows
    ]
    return Module(step=on_labels, batches=batches)


def drawn_below(limit):
    ids = torch.randint(limit, (2, 4, 65))
    return Module(Net(Attention(4), 100_000, 4), batches=[(b[:, :-1], b[:, 1:]) for b in ids])


class Both(torch.optim.SGD):
    def __init__(self, *groups):
        super().__init__([{"params": group} for group in groups])


def optimized(make):
    module = Module()
    module.configure_optimizers = lambda: make(module.net)
    return module


def with_reserved_rows(frozen_head=True, first=40):
    built = trained()
    with torch.no_grad():
        built.head.weight[first : first + 8] = built.head.weight.mean(0)
    built.head.requires_grad_(not frozen_head)
    return Module(built)


BOS = V - 1
ORDER = torch.tensor([2, 0, 3, 1])
SELECTIVE = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
