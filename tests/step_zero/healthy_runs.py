"""Near misses: healthy runs, under the code that each could be taken for."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from cases import (
    BOS,
    ORDER,
    Both,
    MasksPadding,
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
    starting_with,
    step_with_mask,
    time_major,
    tokenizer,
    trained,
    with_loss,
    with_reserved_rows,
)
from kit import (
    EOS,
    PAD,
    Attention,
    Module,
    Net,
    Recurrent,
    V,
    cross_entropy,
    padded,
    words,
)
from networks import Conv, Experts, Indexed, LongConv, Seq2Seq, ShiftsItself
from torch import nn

HEALTHY = [
    ("loss-too-low", "trained", lambda: Module(trained())),
    (
        "loss-too-low",
        "trained, gains at one",
        lambda: Module(changed(trained(), lambda n: n.norm.weight.fill_(1))),
    ),
    (
        "loss-too-low",
        "frequency bias",
        lambda: Module(
            changed(
                Net(Conv()),
                lambda n: n.head.bias.copy_((words()[:200].bincount(minlength=V) + 0.01).log()),
            )
        ),
        {"weights": "fresh"},
    ),
    ("loss-too-high", "wide", lambda: with_loss(lambda z, y: cross_entropy(3.5 * z, y))),
    ("labels-not-shifted", "dna", dna),
    (
        "labels-not-shifted",
        "shifts itself",
        lambda: Module(net(embed=ShiftsItself()), batches=mapped(lambda x, y: (x, x))),
    ),
    ("answer-visible", "fft", lambda: Module(Net(LongConv()))),
    (
        "answer-visible",
        "prefix",
        lambda: Module(
            Net(Attention(mask=prefix_mask)),
            batches=mapped(lambda x, y: (x, y.index_fill(1, torch.arange(9), -100))),
        ),
    ),
    ("answer-visible", "denoising", denoising),
    (
        "answer-visible",
        "copy task",
        lambda: Module(Seq2Seq(), batches=mapped(lambda x, y: ((y, x), y))),
    ),
    (
        "answer-visible",
        "right to left",
        lambda: Module(Net(Attention(mask=torch.triu)), batches=mapped(lambda x, y: (y, x))),
    ),
    ("answer-visible", "plain indexing", lambda: Module(net(Conv(), embed=Indexed()))),
    (
        "wrong-loss-input",
        "log-probabilities",
        lambda: with_loss(lambda z, y: cross_entropy(z.log_softmax(-1), y)),
    ),
    (
        "wrong-loss-input",
        "log of softmax",
        lambda: with_loss(lambda z, y: F.nll_loss((z.softmax(-1) + 1e-8).log().mT, y)),
    ),
    (
        "ids-out-of-range",
        "ignored",
        lambda: with_loss(
            partial(cross_entropy, ignore_index=V),
            batches=mapped(lambda x, y: (x, y.masked_fill(y < 9, V))),
        ),
    ),
    (
        "non-finite",
        "unused classes",
        lambda: with_loss(
            lambda z, y: cross_entropy(F.pad(z, (0, 12), value=torch.finfo(z.dtype).min), y)
        ),
    ),
    (
        "labels-shifted-twice",
        "prompt cut off",
        lambda: with_loss(lambda z, y: cross_entropy(z[:, 1:-1], y[:, 1:-1])),
    ),
    (
        "labels-shifted-twice",
        "answer alone",
        lambda: with_loss(lambda z, y: cross_entropy(z[:, -6:], y[:, -6:])),
    ),
    (
        "labels-misaligned",
        "both transposed",
        lambda: with_loss(lambda z, y: cross_entropy(z.transpose(0, 1), y.T)),
    ),
    (
        "labels-misaligned",
        "both sorted",
        lambda: with_loss(lambda z, y: cross_entropy(z[ORDER], y[ORDER])),
    ),
    ("labels-misaligned", "picked targets", lambda: with_loss(picked)),
    ("rows-mixed", "time-major", lambda: time_major(Recurrent(batch_first=False))),
    ("rows-mixed", "experts", lambda: Module(Net(Experts()))),
    ("rows-mixed", "frozen experts", lambda: Module(frozen(Net(Experts())))),
    ("answer-visible", "frozen fft", lambda: Module(frozen(Net(LongConv())))),
    (
        "labels-misaligned",
        "frozen, both transposed",
        lambda: with_loss(lambda z, y: cross_entropy(z.transpose(0, 1), y.T), frozen(Net())),
    ),
    (
        "rows-mixed",
        "sliding rows",
        lambda: Module(
            batches=[(w[:, :-1], w[:, 1:]) for w in words()[:80].unfold(0, 17, 1).split(16)]
        ),
    ),
    (
        "targets-unmasked",
        "kept tokens",
        lambda: masked_lm(lambda ids, chosen: ids.masked_fill(~chosen, -100)),
    ),
    ("padding-scored", "right", lambda: labelled(lambda b: b["labels"], padded())),
    (
        "padding-scored",
        "runs of every id",
        lambda: Module(
            batches=[
                (b[:, :-1], b[:, 1:]) for b in torch.randint(50, (4, 8, 5)).repeat_interleave(20, 2)
            ]
        ),
    ),
    (
        "padding-attended",
        "masked out",
        lambda: Module(MasksPadding(), step_with_mask, padded(left=True)),
    ),
    ("documents-leak", "kept apart", lambda: packed("position_ids", apart=True)),
    ("documents-leak", "token types", lambda: packed("token_type_ids")),
    ("bos-misplaced", "once", lambda: starting_with([BOS]), tokenizer(bos=BOS)),
    ("ids-misread", "a small alphabet", dna),
    ("ids-misread", "fills a large vocabulary", lambda: drawn_below(100_000)),
    (
        "not-in-optimizer",
        "two optimizers",
        lambda: optimized(
            lambda n: Both(
                [*n.head.parameters()], [p for k, p in n.named_parameters() if "head" not in k]
            )
        ),
    ),
    (
        "not-in-optimizer",
        "master weights",
        lambda: optimized(
            lambda n: torch.optim.SGD(
                [p.detach().double().requires_grad_() for p in n.parameters()]
            )
        ),
    ),
    (
        "no-gradient",
        "idle experts",
        lambda: Module(
            changed(Net(Experts(skips=True)), lambda n: n.mixer.router.bias[0].fill_(-99))
        ),
    ),
    ("no-gradient", "unused head", lambda: Module(net(spare=nn.Linear(16, 3)))),
    (
        "untrained-tokens",
        "trainable",
        lambda: with_reserved_rows(frozen_head=False),
        {"weights": "pretrained"},
    ),
    (
        "untrained-tokens",
        "not scored",
        lambda: with_reserved_rows(first=V - 20),
        {"weights": "pretrained"},
    ),
    ("padding-scored", "dna, with a pad id among its letters", dna, tokenizer(4, pad=0)),
    (
        "eos-never-scored",
        "pad is eos",
        lambda: labelled(lambda b: b["labels"], padded(pad=EOS)),
        tokenizer(pad=EOS),
    ),
    (
        "eos-never-scored",
        "eos begins rows",
        lambda: Module(batches=mapped(lambda x, y: (x.index_fill(1, torch.tensor([0]), EOS), y))),
        tokenizer(pad=PAD),
    ),
    (
        "no-targets",
        "one target",
        lambda: with_loss(
            lambda z, y: cross_entropy(z, F.pad(y[:1, :1], (0, 23, 0, 3), value=-100))
        ),
    ),
    ("loss-scale", "in bits", lambda: with_loss(lambda z, y: cross_entropy(z, y) / math.log(2))),
    (
        "loss-scale",
        "large second term",
        lambda: with_loss(lambda z, y: cross_entropy(z, y) + 9 * z.abs().mean()),
    ),
    (
        "logits-too-wide",
        "confident",
        lambda: with_loss(lambda z, y: cross_entropy(3 * z, y), trained()),
    ),
    ("vocab-mismatch", "rounded up", lambda: Module(Net(vocab=512)), tokenizer()),
    ("pretrained-at-chance", "trained", lambda: Module(trained()), {"weights": "pretrained"}),
]
