"""Runs with one fault each, under the code that must name it."""

import copy
import math
from functools import partial
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from cases import (
    BOS,
    ORDER,
    SELECTIVE,
    block_mask,
    by_time_chunks,
    changed,
    denoising,
    dna,
    drawn_below,
    frozen,
    labelled,
    mapped,
    masked_lm,
    net,
    optimized,
    packed,
    picked,
    prefix_mask,
    recorded,
    starting_with,
    time_major,
    tokenizer,
    trained,
    unmasked,
    with_loss,
    with_reserved_rows,
    zero_head,
)
from kit import (
    EOS,
    MASK,
    PAD,
    Attention,
    Module,
    Net,
    Recurrent,
    V,
    blocks,
    cross_entropy,
    on_labels,
    padded,
    pairs,
    words,
)
from networks import Checkpointed, Conv, Experts, FedBoth, Indexed, LongConv, Seq2Seq, ShiftsItself
from torch import nn

# code: a name, a module, and the check's options
FAULTY = [
    (
        "loss-too-low",
        "label feature",
        lambda: with_loss(
            lambda z, y: cross_entropy(z.scatter_add(-1, y[..., None], z[..., :1] * 0 + 4), y),
            Net(Conv()),
        ),
    ),
    (
        "loss-too-low",
        "tiny V",
        lambda: with_loss(
            lambda z, y: cross_entropy(z + 2 * F.one_hot(y, 4), y), dna().net, dna().batches
        ),
    ),
    (
        "loss-too-high",
        "hostile bias",
        lambda: Module(
            changed(Net(Conv()), lambda n: n.head.bias.index_fill_(0, words()[:200], -7))
        ),
    ),
    (
        "labels-not-shifted",
        "gru",
        lambda: Module(Net(Recurrent()), batches=mapped(lambda x, y: (x, x))),
    ),
    (
        "labels-not-shifted",
        "both sliced",
        lambda: with_loss(
            lambda z, y: cross_entropy(z[:, 1:], y[:, 1:]), batches=mapped(lambda x, y: (x, x))
        ),
    ),
    ("labels-not-shifted", "dna", lambda: dna(shift=0)),
    (
        "labels-not-shifted",
        "frozen, one row",
        lambda: Module(frozen(Net()), batches=mapped(lambda x, y: (x, x), pairs(rows=1))),
    ),
    (
        "labels-not-shifted",
        "targets embedded too",
        lambda: Module(FedBoth(Conv()), batches=mapped(lambda x, y: ((x, y), y))),
    ),
    ("answer-visible", "centred convolution", lambda: Module(Net(Conv(ahead=1)))),
    ("answer-visible", "circular fft", lambda: Module(Net(LongConv(padded=False)))),
    (
        "answer-visible",
        "two-way gru",
        lambda: time_major(Recurrent(batch_first=False, both_ways=True)),
    ),
    ("answer-visible", "mask transposed", lambda: Module(Net(Attention(mask=torch.triu)))),
    ("answer-visible", "decoder", lambda: denoising(causal=False)),
    (
        "answer-visible",
        "encoder reads ahead",
        lambda: Module(Seq2Seq(), batches=mapped(lambda x, y: ((x, x), y))),
    ),
    ("answer-visible", "plain indexing", lambda: Module(net(unmasked(), embed=Indexed()))),
    ("answer-visible", "zero head", lambda: Module(zero_head(Net(unmasked())))),
    ("answer-visible", "frozen", lambda: Module(frozen(Net(unmasked())))),
    (
        "answer-visible",
        "frozen, square",
        lambda: Module(frozen(Net(unmasked())), batches=pairs(rows=12, length=12)),
    ),
    (
        "answer-visible",
        "reentrant",
        lambda: Module(Net(Checkpointed(unmasked(), use_reentrant=True))),
    ),
    (
        "answer-visible",
        "selective",
        lambda: Module(Net(Checkpointed(unmasked(), context_fn=SELECTIVE))),
    ),
    ("answer-visible", "one row", lambda: Module(Net(unmasked()), batches=pairs(rows=1))),
    ("answer-visible", "picked targets", lambda: with_loss(picked, Net(unmasked()))),
    ("answer-visible", "recorded", lambda: with_loss(recorded, Net(unmasked()))),
    ("answer-visible", "chunks", lambda: with_loss(by_time_chunks, Net(unmasked()))),
    ("answer-visible", "padded", lambda: Module(Net(unmasked()), on_labels, padded(left=True))),
    ("answer-visible", "shifted backwards", lambda: Module(batches=mapped(lambda x, y: (y, x)))),
    (
        "wrong-loss-input",
        "softmax module",
        lambda: with_loss(lambda z, y: nn.CrossEntropyLoss()(z.mT.softmax(1), y)),
    ),
    (
        "wrong-loss-input",
        "probabilities to nll",
        lambda: with_loss(lambda z, y: F.nll_loss(z.softmax(-1).mT, y)),
    ),
    (
        "wrong-loss-input",
        "softmax over time",
        lambda: with_loss(lambda z, y: F.nll_loss(z.log_softmax(1).mT, y)),
    ),
    ("ids-out-of-range", "indexed table", lambda: Module(net(embed=Indexed(20)))),
    (
        "ids-out-of-range",
        "other ignore index",
        lambda: Module(batches=mapped(lambda x, y: (x, y.masked_fill(y < 9, -1)))),
    ),
    (
        "non-finite",
        "masked target",
        lambda: with_loss(lambda z, y: cross_entropy(z.index_fill(-1, y[0, :1], -math.inf), y)),
    ),
    (
        "non-finite",
        "another term",
        lambda: with_loss(lambda z, y: cross_entropy(z, y) + z.min().log()),
    ),
    (
        "labels-shifted-twice",
        "state space",
        lambda: with_loss(lambda z, y: cross_entropy(z[:, :-1], y[:, 1:]), Net(LongConv())),
    ),
    ("labels-shifted-twice", "shifts itself too", lambda: Module(net(embed=ShiftsItself()))),
    (
        "labels-misaligned",
        "labels transposed",
        lambda: with_loss(lambda z, y: cross_entropy(z, y.T), Net(Recurrent())),
    ),
    (
        "labels-misaligned",
        "rows sorted",
        lambda: with_loss(lambda z, y: cross_entropy(z, y[ORDER]), Net(Conv())),
    ),
    (
        "labels-misaligned",
        "reshape",
        lambda: with_loss(
            lambda z, y: F.nll_loss(z.reshape(4, V, -1).log_softmax(1), y), Net(Conv())
        ),
    ),
    ("rows-mixed", "gru", lambda: Module(Net(Recurrent(batch_first=False)))),
    ("rows-mixed", "batch norm", lambda: Module(Net(Conv(norm=nn.BatchNorm1d(16))))),
    ("rows-mixed", "frozen", lambda: Module(frozen(Net(Recurrent(batch_first=False))))),
    ("targets-unmasked", "all scored", lambda: masked_lm(lambda ids, chosen: ids)),
    (
        "targets-unmasked",
        "mask inverted",
        lambda: masked_lm(lambda ids, chosen: ids.masked_fill(chosen, -100)),
    ),
    ("padding-scored", "left", lambda: labelled(lambda b: b["input_ids"], padded(left=True))),
    (
        "padding-scored",
        "one a row",
        lambda: labelled(
            lambda b: b["input_ids"].masked_fill(b["attention_mask"].roll(1, 1) == 0, -100),
            padded(),
        ),
        tokenizer(pad=PAD),
    ),
    (
        "padding-scored",
        "image placeholders",
        lambda: Module(
            net(config=SimpleNamespace(image_token_id=MASK)),
            batches=[
                (b[:, :-1], b[:, 1:])
                for b in (x.index_fill(1, torch.arange(5, 13), MASK) for x in blocks())
            ],
        ),
    ),
    ("padding-attended", "recurrent", lambda: labelled(lambda b: b["labels"], padded(left=True))),
    (
        "padding-attended",
        "frozen, no mask",
        lambda: Module(
            frozen(Net()),
            on_labels,
            [b | {"attention_mask": b["labels"] * 0 + 1} for b in padded(left=True)],
        ),
        tokenizer(pad=PAD),
    ),
    ("documents-leak", "positions", lambda: packed("position_ids")),
    ("documents-leak", "sequence ids", lambda: packed("seq_idx")),
    (
        "documents-leak",
        "offsets, frozen",
        lambda: changed(packed("cu_seqlens"), lambda m: frozen(m.net)),
    ),
    ("bos-misplaced", "twice", lambda: starting_with([BOS, BOS]), tokenizer(bos=BOS)),
    (
        "bos-misplaced",
        "opens the reply",
        lambda: starting_with([BOS, 7, 8, 9, BOS], prompt=4),
        tokenizer(bos=BOS),
    ),
    (
        "ids-misread",
        "cut in two",
        lambda: Module(
            batches=[
                (b[:, :-1], b[:, 1:])
                for b in (torch.stack([x, 0 * x], 2).flatten(1) for x in blocks())
            ]
        ),
    ),
    ("ids-misread", "wrapped", lambda: drawn_below(65_536)),
    (
        "not-in-optimizer",
        "head left out",
        lambda: optimized(lambda n: torch.optim.SGD(n.mixer.parameters())),
    ),
    (
        "not-in-optimizer",
        "a copy's",
        lambda: optimized(lambda n: torch.optim.SGD(copy.deepcopy(n).parameters())),
    ),
    (
        "no-gradient",
        "detached",
        lambda: Module(
            changed(Net(), lambda n: n.mixer.register_forward_hook(lambda *x: x[2].detach()))
        ),
    ),
    ("untrained-tokens", "reserved rows", with_reserved_rows, {"weights": "pretrained"}),
    ("answer-visible", "a scored prefix", lambda: Module(Net(Attention(mask=prefix_mask)))),
    (
        "answer-visible",
        "within blocks, one row",
        lambda: Module(frozen(Net(Attention(mask=block_mask))), batches=pairs(rows=1)),
    ),
    (
        "answer-visible",
        "experts",
        lambda: Module(frozen(Net(nn.Sequential(unmasked(), Experts())))),
    ),
    (
        "answer-visible",
        "layers called one by one",
        lambda: Module(
            Net(unmasked()),
            lambda m, b: cross_entropy(m.net.head(m.net.mixer(m.net.embed(b[0]))), b[1]),
        ),
    ),
    (
        "labels-misaligned",
        "frozen, transposed",
        lambda: with_loss(lambda z, y: cross_entropy(z.transpose(0, 1), y), frozen(Net())),
    ),
    (
        "labels-not-shifted",
        "frozen, both sliced",
        lambda: with_loss(
            lambda z, y: cross_entropy(z[:, 1:], y[:, 1:]),
            frozen(Net()),
            mapped(lambda x, y: (x, x)),
        ),
    ),
    (
        "padding-scored",
        "no mask",
        lambda: Module(batches=[(b["input_ids"][:, :-1], b["input_ids"][:, 1:]) for b in padded()]),
    ),
    (
        "eos-never-scored",
        "by the mask",
        lambda: labelled(
            lambda b: b["input_ids"].masked_fill(b["input_ids"] == EOS, -100), padded(pad=EOS)
        ),
    ),
    (
        "eos-never-scored",
        "ignore_index",
        lambda: with_loss(
            partial(cross_entropy, ignore_index=EOS),
            batches=[(b["input_ids"][:, :-1], b["input_ids"][:, 1:]) for b in padded(pad=EOS)],
        ),
        tokenizer(),
    ),
    (
        "no-targets",
        "mask of zeros",
        lambda: with_loss(
            lambda z, y: (cross_entropy(z, y, reduction="none") * (y < 0).flatten()).sum()
        ),
    ),
    (
        "loss-scale",
        "by rows",
        lambda: with_loss(lambda z, y: cross_entropy(z, y, reduction="sum") / len(y)),
    ),
    (
        "loss-scale",
        "by positions",
        lambda: with_loss(
            lambda z, y: cross_entropy(z, y.masked_fill(y % 3 == 0, -100), reduction="none").mean()
        ),
    ),
    ("loss-scale", "a mean, by rows", lambda: with_loss(lambda z, y: cross_entropy(z, y) / len(y))),
    (
        "logits-too-wide",
        "scaled up",
        lambda: with_loss(lambda z, y: cross_entropy(8 * z, y), Net(Conv())),
    ),
    ("vocab-mismatch", "added tokens", Module, tokenizer(V + 2)),
    ("vocab-mismatch", "another's", lambda: Module(Net(vocab=3 * V)), tokenizer()),
    (
        "pretrained-at-chance",
        "lost head",
        lambda: Module(changed(trained(), lambda n: n.head.reset_parameters())),
        {"weights": "pretrained"},
    ),
]
