"""The probes work in every set-up, and leave no trace."""

import collections
import random
from types import SimpleNamespace

import pytest
import torch
from cases import SELECTIVE, frozen
from kit import (
    Attention,
    Module,
    Net,
    V,
    alarms,
    cross_entropy,
    diagnose,
    exact_and_untouched,
    on_pairs,
    padded,
    pairs,
)
from networks import Checkpointed
from torch import nn

from ppl_callbacks import record_loss


class Stateful(nn.Module):
    """Changes all that a `forward` can."""

    def __init__(self):
        super().__init__()
        self.attention, self.calls, self.notes = Attention(), 0, []
        self.register_buffer("mean", torch.zeros(()))
        self.bias = nn.Parameter(torch.zeros(()), requires_grad=False)
        self.queue = collections.deque([torch.zeros(())], 1)
        self.counter = SimpleNamespace(calls=0, dice=random.Random(0))

    def forward(self, x):
        self.calls += 1
        self.notes.append(random.random())
        self.mean += x.detach().mean()
        self.counter.calls += 1
        out = self.attention(x) + self.bias.clone() + self.queue[0].clone()
        self.bias.data -= 0.01
        self.queue[0] += 0.001 * self.counter.calls * self.counter.dice.random()
        return out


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

    assert "answer-visible" in exact_and_untouched(module).checked
    bare, watched = (next(m for m in x.modules() if isinstance(m, Stateful)) for x in modules)
    assert (bare.calls, bare.notes) == (watched.calls, watched.notes)
    assert steps.count(modules[0]) == steps.count(modules[1])


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("ahead", [1, 0])
def test_targets_picked_from_unshifted_labels(ahead, compiled):
    def loss(hidden, head, targets):
        return cross_entropy(head(hidden), targets)

    def step(module, batch):
        labels = batch["labels"]
        before = torch.nn.functional.pad(labels[:, 1:] >= 0, (0, 1)).flatten().nonzero()[:, 0]
        hidden = module.net.hidden(batch["input_ids"]).flatten(0, 1)[before]
        return scored(hidden, module.net.head, labels.flatten()[before + ahead])

    scored = torch.compile(loss, backend="eager") if compiled else loss
    report = diagnose(Module(step=step, batches=padded()))
    assert alarms(report) == ["labels-not-shifted"] * (not ahead and not compiled)
    assert ("labels-not-shifted" in report.not_checked) == compiled


@pytest.mark.parametrize("leaks", [False, True])
def test_a_loss_that_indexes_the_head_row_by_row(leaks):
    def step(module, batch):
        weight, hidden = module.net.head.weight, module.net(batch[0])
        rows = zip(hidden, batch[1], strict=True)
        nats = [(h @ weight.T).logsumexp(-1) - (h * weight[y]).sum(-1) for h, y in rows]
        nats = torch.stack(nats)
        record_loss(nats, batch[1], V)
        return nats.mean()

    net = Net(Attention(mask=torch.ones_like if leaks else torch.tril))
    net.forward = net.hidden
    report = diagnose(Module(net, step, pairs(rows=20)))
    assert (alarms(report), "answer-visible" in report.checked) == (
        ["answer-visible"] * leaks,
        True,
    )


class Mapped(Attention):
    """Builds its mask in `vmap`, as transformers 4 does, and runs a gated layer in there too."""

    def __init__(self, allows):
        places = lambda ones: torch.arange(ones.shape[-1])  # noqa: E731
        pairwise = torch.vmap(torch.vmap(allows, (None, 0)), (0, None))
        super().__init__(mask=lambda ones: pairwise(places(ones), places(ones)))
        self.gain = nn.Parameter(torch.ones(()))

    def forward(self, x):
        gated = lambda row: (row * self.gain).mul_(row.topk(1).values.sigmoid())  # noqa: E731
        return torch.vmap(gated)(super().forward(x))


@pytest.mark.cpu_only
@pytest.mark.parametrize("build", [lambda net: net, frozen])
@pytest.mark.parametrize("leaks", [False, True])
def test_a_network_that_uses_vmap(build, leaks):
    net = build(Net(Mapped(lambda query, key: key <= query + leaks)))
    report = diagnose(Module(net, on_pairs()))
    assert (alarms(report), "answer-visible" in report.checked) == (
        ["answer-visible"] * leaks,
        True,
    )
