"""For each code, faulty runs and healthy near misses."""

import copy
import math
import pickle
import random
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from kit import (
    EOS,
    MASK,
    PAD,
    Attention,
    Module,
    Net,
    Recurrent,
    V,
    alarms,
    blocks,
    cross_entropy,
    diagnose,
    exact_and_untouched,
    fit,
    on_labels,
    on_pairs,
    padded,
    pairs,
    reference,
    words,
)  # fmt: skip
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from ppl_callbacks import StepZeroCheck, StepZeroError, record_logits, record_loss
from ppl_callbacks.step_zero.rules import CODES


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
    def __init__(self):
        super().__init__()
        self.attention, self.router = Attention(), nn.Linear(16, 3)
        self.experts = nn.ModuleList(nn.Linear(16, 16) for _ in range(3))

    def forward(self, x):
        flat = self.attention(x).flatten(0, 1)
        weight, choice = self.router(flat).softmax(-1).max(-1)
        out = torch.zeros_like(flat)
        for i, expert in enumerate(self.experts):
            out[choice == i] = expert(flat[choice == i]) * weight[choice == i, None]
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
    return allowed.tril().index_fill(1, torch.arange(10), True)


def trained():
    module = Module(Net(Recurrent()), batches=pairs(2), lr=0.03)
    fit(module, max_epochs=40, limit_val_batches=0)
    return copy.deepcopy(module.net)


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


def tokenizer(size=V, pad=None):
    return {"tokenizer": Tokenizer(size=size, eos_token_id=EOS, pad_token_id=pad)}


ORDER = torch.tensor([2, 0, 3, 1])
SELECTIVE = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])

# code: a name, a module, and the check's options
FAULTY = [
    ("loss-too-low", "label feature", lambda: with_loss(lambda z, y: cross_entropy(z.scatter_add(-1, y[..., None], z[..., :1] * 0 + 4), y), Net(Conv()))),
    ("loss-too-low", "tiny V", lambda: with_loss(lambda z, y: cross_entropy(z + 2 * F.one_hot(y, 4), y), dna().net, dna().batches)),
    ("loss-too-high", "hostile bias", lambda: Module(changed(Net(Conv()), lambda n: n.head.bias.index_fill_(0, words()[:200], -7)))),
    ("labels-not-shifted", "gru", lambda: Module(Net(Recurrent()), batches=mapped(lambda x, y: (x, x)))),
    ("labels-not-shifted", "both sliced", lambda: with_loss(lambda z, y: cross_entropy(z[:, 1:], y[:, 1:]), batches=mapped(lambda x, y: (x, x)))),
    ("labels-not-shifted", "dna", lambda: dna(shift=0)),
    ("labels-not-shifted", "frozen, one row", lambda: Module(frozen(Net()), batches=mapped(lambda x, y: (x, x), pairs(rows=1)))),
    ("labels-not-shifted", "targets embedded too", lambda: Module(FedBoth(Conv()), batches=mapped(lambda x, y: ((x, y), y)))),
    ("answer-visible", "centred convolution", lambda: Module(Net(Conv(ahead=1)))),
    ("answer-visible", "circular fft", lambda: Module(Net(LongConv(padded=False)))),
    ("answer-visible", "two-way gru", lambda: time_major(Recurrent(batch_first=False, both_ways=True))),
    ("answer-visible", "mask transposed", lambda: Module(Net(Attention(mask=torch.triu)))),
    ("answer-visible", "decoder", lambda: denoising(causal=False)),
    ("answer-visible", "encoder reads ahead", lambda: Module(Seq2Seq(), batches=mapped(lambda x, y: ((x, x), y)))),
    ("answer-visible", "plain indexing", lambda: Module(net(unmasked(), embed=Indexed()))),
    ("answer-visible", "zero head", lambda: Module(zero_head(Net(unmasked())))),
    ("answer-visible", "frozen", lambda: Module(frozen(Net(unmasked())))),
    ("answer-visible", "frozen, square", lambda: Module(frozen(Net(unmasked())), batches=pairs(rows=12, length=12))),
    ("answer-visible", "reentrant", lambda: Module(Net(Checkpointed(unmasked(), use_reentrant=True)))),
    ("answer-visible", "selective", lambda: Module(Net(Checkpointed(unmasked(), context_fn=SELECTIVE)))),
    ("answer-visible", "one row", lambda: Module(Net(unmasked()), batches=pairs(rows=1))),
    ("answer-visible", "picked targets", lambda: with_loss(picked, Net(unmasked()))),
    ("answer-visible", "recorded", lambda: with_loss(recorded, Net(unmasked()))),
    ("answer-visible", "chunks", lambda: with_loss(by_time_chunks, Net(unmasked()))),
    ("answer-visible", "padded", lambda: Module(Net(unmasked()), on_labels, padded(left=True))),
    ("answer-visible", "shifted backwards", lambda: Module(batches=mapped(lambda x, y: (y, x)))),
    ("wrong-loss-input", "softmax module", lambda: with_loss(lambda z, y: nn.CrossEntropyLoss()(z.mT.softmax(1), y))),
    ("wrong-loss-input", "probabilities to nll", lambda: with_loss(lambda z, y: F.nll_loss(z.softmax(-1).mT, y))),
    ("wrong-loss-input", "softmax over time", lambda: with_loss(lambda z, y: F.nll_loss(z.log_softmax(1).mT, y))),
    ("ids-out-of-range", "indexed table", lambda: Module(net(embed=Indexed(20)))),
    ("ids-out-of-range", "other ignore index", lambda: Module(batches=mapped(lambda x, y: (x, y.masked_fill(y < 9, -1))))),
    ("non-finite", "masked target", lambda: with_loss(lambda z, y: cross_entropy(z.index_fill(-1, y[0, :1], -math.inf), y))),
    ("non-finite", "another term", lambda: with_loss(lambda z, y: cross_entropy(z, y) + z.min().log())),
    ("labels-shifted-twice", "state space", lambda: with_loss(lambda z, y: cross_entropy(z[:, :-1], y[:, 1:]), Net(LongConv()))),
    ("labels-shifted-twice", "shifts itself too", lambda: Module(net(embed=ShiftsItself()))),
    ("labels-misaligned", "labels transposed", lambda: with_loss(lambda z, y: cross_entropy(z, y.T), Net(Recurrent()))),
    ("labels-misaligned", "rows sorted", lambda: with_loss(lambda z, y: cross_entropy(z, y[ORDER]), Net(Conv()))),
    ("labels-misaligned", "reshape", lambda: with_loss(lambda z, y: F.nll_loss(z.reshape(4, V, -1).log_softmax(1), y), Net(Conv()))),
    ("rows-mixed", "gru", lambda: Module(Net(Recurrent(batch_first=False)))),
    ("rows-mixed", "batch norm", lambda: Module(Net(Conv(norm=nn.BatchNorm1d(16))))),
    ("rows-mixed", "frozen", lambda: Module(frozen(Net(Recurrent(batch_first=False))))),
    ("targets-unmasked", "all scored", lambda: masked_lm(lambda ids, chosen: ids)),
    ("targets-unmasked", "mask inverted", lambda: masked_lm(lambda ids, chosen: ids.masked_fill(chosen, -100))),
    ("padding-scored", "left", lambda: labelled(lambda b: b["input_ids"], padded(left=True))),
    ("padding-scored", "no mask", lambda: Module(batches=[(b["input_ids"][:, :-1], b["input_ids"][:, 1:]) for b in padded()])),
    ("eos-never-scored", "by the mask", lambda: labelled(lambda b: b["input_ids"].masked_fill(b["input_ids"] == EOS, -100), padded(pad=EOS))),
    ("eos-never-scored", "ignore_index", lambda: with_loss(partial(cross_entropy, ignore_index=EOS), batches=[(b["input_ids"][:, :-1], b["input_ids"][:, 1:]) for b in padded(pad=EOS)]), tokenizer()),
    ("no-targets", "mask of zeros", lambda: with_loss(lambda z, y: (cross_entropy(z, y, reduction="none") * torch.zeros(y.numel())).sum())),
    ("loss-scale", "by rows", lambda: with_loss(lambda z, y: cross_entropy(z, y, reduction="sum") / len(y))),
    ("loss-scale", "by positions", lambda: with_loss(lambda z, y: cross_entropy(z, y.masked_fill(y % 3 == 0, -100), reduction="none").mean())),
    ("loss-scale", "a mean, by rows", lambda: with_loss(lambda z, y: cross_entropy(z, y) / len(y))),
    ("logits-too-wide", "scaled up", lambda: with_loss(lambda z, y: cross_entropy(8 * z, y), Net(Conv()))),
    ("vocab-mismatch", "added tokens", Module, tokenizer(V + 2)),
    ("vocab-mismatch", "another's", lambda: Module(Net(vocab=3 * V)), tokenizer()),
    ("pretrained-at-chance", "lost head", lambda: Module(changed(trained(), lambda n: n.head.reset_parameters())), {"weights": "pretrained"}),
]  # fmt: skip

HEALTHY = [
    ("loss-too-low", "trained", lambda: Module(trained())),
    ("loss-too-low", "trained, gains at one", lambda: Module(changed(trained(), lambda n: n.norm.weight.fill_(1)))),
    ("loss-too-low", "frequency bias", lambda: Module(changed(Net(Conv()), lambda n: n.head.bias.copy_((words()[:200].bincount(minlength=V) + 0.01).log()))), {"weights": "fresh"}),
    ("loss-too-high", "wide", lambda: with_loss(lambda z, y: cross_entropy(3.5 * z, y))),
    ("labels-not-shifted", "dna", dna),
    ("labels-not-shifted", "shifts itself", lambda: Module(net(embed=ShiftsItself()), batches=mapped(lambda x, y: (x, x)))),
    ("answer-visible", "fft", lambda: Module(Net(LongConv()))),
    ("answer-visible", "prefix", lambda: Module(Net(Attention(mask=prefix_mask)))),
    ("answer-visible", "denoising", denoising),
    ("answer-visible", "copy task", lambda: Module(Seq2Seq(), batches=mapped(lambda x, y: ((y, x), y)))),
    ("answer-visible", "right to left", lambda: Module(Net(Attention(mask=torch.triu)), batches=mapped(lambda x, y: (y, x)))),
    ("answer-visible", "plain indexing", lambda: Module(net(Conv(), embed=Indexed()))),
    ("wrong-loss-input", "log-probabilities", lambda: with_loss(lambda z, y: cross_entropy(z.log_softmax(-1), y))),
    ("wrong-loss-input", "log of softmax", lambda: with_loss(lambda z, y: F.nll_loss((z.softmax(-1) + 1e-8).log().mT, y))),
    ("ids-out-of-range", "ignored", lambda: with_loss(partial(cross_entropy, ignore_index=V), batches=mapped(lambda x, y: (x, y.masked_fill(y < 9, V))))),
    ("non-finite", "unused classes", lambda: with_loss(lambda z, y: cross_entropy(F.pad(z, (0, 12), value=torch.finfo().min), y))),
    ("labels-shifted-twice", "prompt cut off", lambda: with_loss(lambda z, y: cross_entropy(z[:, 1:-1], y[:, 1:-1]))),
    ("labels-shifted-twice", "answer alone", lambda: with_loss(lambda z, y: cross_entropy(z[:, -6:], y[:, -6:]))),
    ("labels-misaligned", "both transposed", lambda: with_loss(lambda z, y: cross_entropy(z.transpose(0, 1), y.T))),
    ("labels-misaligned", "both sorted", lambda: with_loss(lambda z, y: cross_entropy(z[ORDER], y[ORDER]))),
    ("labels-misaligned", "picked targets", lambda: with_loss(picked)),
    ("rows-mixed", "time-major", lambda: time_major(Recurrent(batch_first=False))),
    ("rows-mixed", "experts", lambda: Module(Net(Experts()))),
    ("rows-mixed", "sliding rows", lambda: Module(batches=[(w[:, :-1], w[:, 1:]) for w in words()[:80].unfold(0, 17, 1).split(16)])),
    ("targets-unmasked", "kept tokens", lambda: masked_lm(lambda ids, chosen: ids.masked_fill(~chosen, -100))),
    ("padding-scored", "left", lambda: labelled(lambda b: b["labels"], padded(left=True))),
    ("padding-scored", "dna, with a pad id among its letters", dna, tokenizer(4, pad=0)),
    ("eos-never-scored", "pad is eos", lambda: labelled(lambda b: b["labels"], padded(pad=EOS)), tokenizer(pad=EOS)),
    ("eos-never-scored", "eos begins rows", lambda: Module(batches=mapped(lambda x, y: (x.index_fill(1, torch.tensor([0]), EOS), y))), tokenizer(pad=PAD)),
    ("no-targets", "one target", lambda: with_loss(lambda z, y: cross_entropy(z, F.pad(y[:1, :1], (0, 23, 0, 3), value=-100)))),
    ("loss-scale", "in bits", lambda: with_loss(lambda z, y: cross_entropy(z, y) / math.log(2))),
    ("loss-scale", "large second term", lambda: with_loss(lambda z, y: cross_entropy(z, y) + 9 * z.abs().mean())),
    ("logits-too-wide", "confident", lambda: with_loss(lambda z, y: cross_entropy(3 * z, y), trained())),
    ("vocab-mismatch", "rounded up", lambda: Module(Net(vocab=512)), tokenizer()),
    ("pretrained-at-chance", "trained", lambda: Module(trained()), {"weights": "pretrained"}),
]  # fmt: skip


def cases(table):
    return [pytest.param(c[0], c[2], c[3] if c[3:] else {}, id=f"{c[0]}: {c[1]}") for c in table]


@pytest.mark.parametrize(("code", "build", "options"), cases(FAULTY))
def test_a_fault_gives_its_cause_and_no_echo(code, build, options):
    found = set(alarms(diagnose(build(), **options)))
    assert found <= {code, "loss-too-low", "loss-too-high"}
    assert code in found


@pytest.mark.parametrize(("code", "build", "options"), cases(HEALTHY))
@pytest.mark.parametrize("seed", range(3))
def test_a_near_miss_is_quiet(code, build, options, seed):
    torch.manual_seed(seed)
    report = diagnose(build(), **options)
    assert alarms(report) == []
    assert code not in report.not_checked


@pytest.mark.parametrize("seed", range(20))
def test_a_masked_model_of_repetitive_text_is_quiet(seed):
    torch.manual_seed(seed)
    ids = (torch.rand(2, 80) < 0.02).cumsum(1).add(torch.arange(2)[:, None]) % 4 + 3
    chosen = torch.rand(ids.shape) < 0.12
    batch = (ids.masked_fill(chosen, MASK), ids.masked_fill(~chosen, -100))
    assert (
        alarms(diagnose(Module(Net(Recurrent(both_ways=True), vocab=7), batches=[batch] * 2))) == []
    )


def test_dividing_by_the_accumulated_batches_again():
    module = with_loss(lambda z, y: cross_entropy(z, y) / 2)
    assert alarms(diagnose(module, {"accumulate_grad_batches": 2})) == ["loss-scale"]


def test_every_code_has_both_kinds_of_case():
    assert {c[0] for c in FAULTY} == {c[0] for c in HEALTHY} == set(CODES) - {"ranks-share-data"}


def test_the_split_is_that_of_a_float64_reference():
    module = Module(trained().eval())
    (x, y), *_ = module.batches
    z, y = module.net(x).detach().flatten(0, 1).double(), y.flatten()
    costs = -z.log_softmax(-1)
    shuffled = (costs[:, y].sum() - costs[:, y].trace()) / (len(y) * (len(y) - 1))
    loss = reference(z, y)[0] / len(y)
    expected = {"spread": costs.mean() - math.log(V), "prior": shuffled - costs.mean()}
    expected |= {"context": loss - shuffled, "loss": loss, "ln_vocab": math.log(V)}
    figures = diagnose(module).figures
    assert {k: figures[k] for k in expected} == pytest.approx(
        {k: float(v) for k, v in expected.items()}, abs=2e-5
    )


@pytest.mark.parametrize(("loss", "share"), [(10.7940, 0.9695), (10.9876, 1.1767)])
def test_known_first_losses_are_no_alarm(loss, share):
    report = judge([FirstBatch(loss=loss, vocab_size=50257)])
    assert report.findings == ()
    assert report.figures["vocab_share"] == pytest.approx(share, abs=1e-4)


@pytest.mark.parametrize(
    ("loss", "weights", "expected"),
    [
        (6.3, "auto", []),
        (2.0, "auto", [("loss-too-low", "warning")]),
        (2.0, "fresh", [("loss-too-low", "error")]),
        (2.0, "pretrained", [("loss-too-low", "note")]),
        (600.0, "auto", [("loss-too-high", "warning")]),
        (math.nan, "auto", [("non-finite", "error")]),
    ],
)
def test_a_scalar_loss_is_still_compared(loss, weights, expected):
    module = with_loss(lambda z, y: z.sum() * 0 + loss)
    report = diagnose(module, {"accumulate_grad_batches": 2}, vocab_size=V, weights=weights)
    assert [(f.code, f.level) for f in report.findings] == expected
    assert "record_logits" in report.not_checked["answer-visible"]


def test_a_recorded_fused_loss_is_probed_through_the_network():
    def loss(z, y):
        record_loss(nats := z.logsumexp(-1) - z.gather(-1, y[..., None])[..., 0], y, V)
        return nats.mean()

    assert alarms(diagnose(with_loss(loss, Net(unmasked())))) == ["answer-visible"]


def test_no_path_between_positions_reads_not_checked():
    built = changed(Net(unmasked()), lambda n: n.mixer.out.weight.zero_())
    report = diagnose(Module(zero_head(built)))
    assert alarms(report) == []
    assert "zero-initialised" in report.not_checked["answer-visible"]


def test_an_error_stops_the_run_unless_told_otherwise(capsys):
    module = Module(Net(unmasked()))
    weights = copy.deepcopy(module.state_dict())
    with pytest.raises(StepZeroError, match=r'ignore=\["answer-visible"\]') as stopped:
        fit(module, StepZeroCheck())
    assert all(torch.equal(weights[key], value) for key, value in module.state_dict().items())
    assert pickle.loads(pickle.dumps(stopped.value)).report == stopped.value.report
    assert "ERROR answer-visible" in capsys.readouterr().out

    fit(module, warns := StepZeroCheck(on_error="warn"))
    assert (module.global_step, alarms(warns.report)) == (2, ["answer-visible"])
    assert diagnose(Module(Net(unmasked())), ignore="answer-visible").findings == ()


def test_a_silenced_cause_does_not_come_back_as_its_echo():
    module = Module(batches=mapped(lambda x, y: (x, x)))
    assert alarms(diagnose(module, ignore=["labels-not-shifted"])) == []


def test_a_bad_id_is_caught_in_the_sanity_check_and_never_trained_on(capsys):
    assert alarms(diagnose(Module(Net(vocab=50)), {"limit_val_batches": 2})) == ["ids-out-of-range"]
    capsys.readouterr()
    with pytest.raises(IndexError):
        fit(Module(Net(vocab=50)), StepZeroCheck(on_error="warn"))
    assert "ids-out-of-range" in capsys.readouterr().out


class Stateful(nn.Module):
    """Changes all that a `forward` can."""

    def __init__(self):
        super().__init__()
        self.attention, self.calls, self.notes = Attention(), 0, []
        self.register_buffer("mean", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        self.notes.append(random.random())
        self.mean += x.detach().mean()
        return self.attention(x)


class Overwrites(torch.autograd.Function):
    """Like fused kernels that write their gradient over what they saved."""

    @staticmethod
    def forward(ctx, x):
        ctx.slope = x.cos()
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return ctx.slope.mul_(grad)


class Fused(Attention):
    def forward(self, x):
        return Overwrites.apply(super().forward(x))


@pytest.mark.parametrize(
    "build",
    [
        lambda: frozen(Net(Stateful())),
        lambda: Net(Checkpointed(Stateful())),
        lambda: Net(Checkpointed(Stateful(), use_reentrant=True)),
        lambda: Net(Checkpointed(Stateful(), context_fn=SELECTIVE)),
        lambda: Net(nn.Sequential(Stateful(), Fused())),
    ],
)
def test_the_probe_leaves_no_trace(build):
    modules, steps = [], []

    def step(module, batch):
        steps.append(module)
        return on_pairs()(module, batch)

    def module():
        random.seed(0)
        modules.append(Module(build(), step))
        return modules[-1]

    assert "answer-visible" not in exact_and_untouched(module).not_checked
    bare, watched = (next(m for m in x.modules() if isinstance(m, Stateful)) for x in modules)
    assert (bare.calls, bare.notes) == (watched.calls, watched.notes)
    assert steps.count(modules[0]) == steps.count(modules[1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "new"}, "weights must be"),
        ({"on_error": "stop"}, "on_error must be"),
        ({"vocab_size": 1.5}, "vocab_size must be"),
        ({"ignore": ["leak"]}, "unknown code 'leak'.*answer-visible"),
        ({"tokenizer": 3}, "transformers tokenizer"),
    ],
)
def test_misuse_names_the_cause(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        StepZeroCheck(**options)
