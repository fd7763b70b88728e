"""Steps that take a plan unread, or are replayed together, score as if each were read alone."""

import enum
import itertools
import warnings
from unittest import mock

import kit
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from fused_losses import TokenLogProbs, kernel
from kit import (
    Module,
    Net,
    V,
    all_three,
    assert_exact,
    cross_entropy,
    exact_and_untouched,
    fit,
    pairs,
    says,
)

from ppl_callbacks.capture import functions, needs, stacked, steps

pytestmark = pytest.mark.devices

BATCHES = 40  # half of them train


def each(z, y):
    return cross_entropy(z, y, reduction="none").view(y.shape)


def kept(y):
    return y % 3 > 0


def module_with(loss, keep=lambda y: y >= 0, batches=None):
    def step(module, batch):
        z, y = module.net(batch[0]), batch[1]
        module.truth(z, y.masked_fill(~keep(y), -100))
        return loss(z, y)

    return Module(step=step, batches=batches or pairs(BATCHES))


def spy(owner, name):
    return mock.patch.object(owner, name, side_effect=getattr(owner, name), autospec=True)


LOSSES = {
    "ordinary": cross_entropy,
    "summed": lambda z, y: cross_entropy(z, y, reduction="sum") / y.numel(),
    "in two chunks": lambda z, y: cross_entropy(z[:2], y[:2]) + cross_entropy(z[2:], y[2:]),
    "smoothed": lambda z, y: cross_entropy(z, y, label_smoothing=0.1),
    "by hand": lambda z, y: -z.log_softmax(-1).gather(-1, y[..., None]).mean(),
    "fused": lambda z, y: -TokenLogProbs.apply(z.flatten(0, 1), y.flatten()).mean(),
}


@pytest.mark.parametrize("name", LOSSES)
def test_most_steps_are_not_read_until_they_are_scored(name):
    with spy(steps.Capture, "_planned") as read:
        exact_and_untouched(lambda: module_with(LOSSES[name]))
    if type(torch.zeros(1, device=kit.DEVICE)) is torch.Tensor:  # the second device has a subclass
        assert read.call_count < BATCHES / 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("reduction", "vocab"), [("mean", V), ("none", V), ("mean", 9000)])
def test_half_precision_logits_give_their_true_nll(dtype, reduction, vocab):
    def step(module, batch):
        module.truth(z := module.net(batch[0]).to(dtype), y := batch[1])
        return cross_entropy(z, y, reduction=reduction).mean()

    exact_and_untouched(lambda: Module(Net(vocab=vocab), step, pairs(BATCHES)))


def test_each_length_keeps_its_own_rows():
    batches = [pairs(1, 3 + i % 2, 10 + i % 3)[0] for i in range(2 * BATCHES)]
    exact_and_untouched(lambda: module_with(cross_entropy, batches=batches))


def test_ids_and_targets_may_be_written_over_after_the_loss():
    def step(module, batch):
        ids, targets = (x.clone() for x in batch)
        module.truth(logits := module.net(ids), targets)
        loss = cross_entropy(logits, targets)
        if not module.training:
            ids.zero_(), targets.zero_()
        return loss

    exact_and_untouched(lambda: Module(step=step, batches=pairs(BATCHES)))


def test_a_call_that_stops_being_trained_on_stops_counting():
    def step(module, batch):
        z, y = module.net(batch[0]), batch[1]
        first, second = cross_entropy(z[:2], y[:2]), cross_entropy(z[2:], y[2:])
        rows = 2 if module.global_step >= 12 else 4
        module.truth(z[:rows], y[:rows])
        return first + second if rows == 4 else first

    module = Module(step=step, batches=pairs(BATCHES))
    assert_exact(fit(module, *all_three(), limit_val_batches=0).last, module, ["train"])


@pytest.mark.parametrize("is_first", [True, False])
def test_a_gradient_that_is_only_logged_weighs_nothing(is_first):
    class Logs(Module):
        def log_gradient(self):
            torch.autograd.grad(self.losses.mean(), self.net.head.weight, retain_graph=True)

        def backward(self, loss):
            loss.backward(retain_graph=True)
            if not is_first:
                self.log_gradient()

    def step(module, batch):
        z, y = module.net(batch[0]), batch[1]
        module.truth(z, y.masked_fill(~kept(y), -100))
        module.losses = each(z, y)
        if is_first and module.training:
            module.log_gradient()
        return (module.losses * kept(y)).mean()

    exact_and_untouched(lambda: Logs(step=step, batches=pairs(BATCHES)))


def test_a_sign_that_turns_late_is_refused():
    def step(module, batch):
        loss = cross_entropy(module.net(batch[0]), batch[1])
        return -loss if module.global_step == 15 else loss

    with says("less likely"):
        logged = fit(Module(step=step, batches=pairs(BATCHES)), *all_three()).last
    assert "train/nll" not in logged


LATE = {
    "by hand": LOSSES["by hand"],
    "fused": LOSSES["fused"],
    "a saved apply": lambda z, y, f=TokenLogProbs.apply: -f(z.flatten(0, 1), y.flatten()).mean(),
}


@pytest.mark.parametrize("late", LATE)
@pytest.mark.parametrize("first", ["ordinary", "fused"])
@pytest.mark.parametrize("head", [lambda *x: F.linear(*x), F.linear, lambda h, w: h @ w.T])
def test_a_loss_that_joins_late_is_counted_or_refused(first, late, head):
    def step(module, batch):
        z, y = head(module.net.hidden(batch[0]), module.net.head.weight), batch[1]
        rows = 4 if module.global_step >= 12 else 2
        module.truth(z[:rows], y[:rows])
        return LOSSES[first](z[:2], y[:2]) + (LATE[late](z[2:], y[2:]) if rows == 4 else 0)

    module = Module(step=step, batches=pairs(BATCHES))
    points = fit(module, *all_three(), log_every_n_steps=1, limit_val_batches=0).rows
    points = [point for point in points if "train/nll" in point]
    for point in points:
        nats, tokens = module.sums["train"][point["step"]]
        assert (point["train/tokens"], point["train/nll"]) == (tokens, pytest.approx(nats / tokens))
    assert len(points) >= BATCHES / 2 - 1


class Layer(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def test_functions_that_are_only_layers_are_passed_over_after_the_surveys():
    loss = lambda z, y: cross_entropy(Layer.apply(z)[:2], y[:2])  # noqa: E731
    first_rows = lambda y: torch.arange(len(y), device=y.device)[:, None] < 2  # noqa: E731
    with spy(functions.Functions, "forward") as watched:
        exact_and_untouched(lambda: module_with(loss, first_rows))
    assert 0 < watched.call_count < BATCHES / 2


@pytest.mark.parametrize("is_frozen_copy", [True, False])
def test_only_the_trained_networks_unscored_rows_widen_the_watch(is_frozen_copy):
    def step(module, batch):
        with torch.no_grad():
            (module.teacher if is_frozen_copy else module.net)(batch[0])
        module.truth(z := module.net(batch[0]), batch[1])
        return cross_entropy(z, batch[1])

    def build():
        module = Module(step=step, batches=pairs(BATCHES))
        module.teacher = Net().requires_grad_(False)
        return module

    with spy(needs.Needs, "see_any_loss") as widened:
        exact_and_untouched(build)
    assert widened.called != is_frozen_copy


class Scaled(TokenLogProbs):
    @staticmethod
    def forward(ctx, logits, targets, scale):
        return TokenLogProbs.forward(ctx, logits, targets) * scale

    @staticmethod
    def backward(ctx, gradient):
        return *TokenLogProbs.backward(ctx, gradient)[:2], None


def test_a_proof_lapses_when_an_option_in_a_tensor_changes():
    def step(module, batch):
        module.truth(z := module.net(batch[0]), y := batch[1])
        scale = z.new_tensor(0.5 if module.global_step >= 12 else 1.0)
        return -Scaled.apply(z.flatten(0, 1), y.flatten(), scale).mean()

    module = Module(step=step, batches=pairs(BATCHES))
    with says("left out|leaves out"):
        logged = fit(module, *all_three(), limit_val_batches=0).last
    nll, tokens = module.expected("train", slice(12))
    assert (logged["train/tokens"], logged["train/nll"]) == (tokens, pytest.approx(nll))


Reduction = enum.Enum("Reduction", "none mean sum", start=0)


def reduced(z, y, reduction):
    reduction = Reduction[reduction] if isinstance(reduction, str) else Reduction(reduction)
    return F.cross_entropy(z, y, reduction=reduction.name)


fused_reduced = kernel(reduced)
REDUCING = {
    "ordinary": lambda z, y, reduction: F.cross_entropy(z, y, reduction=reduction),
    "smoothed": lambda z, y, reduction: F.cross_entropy(
        z, y, None, None, -100, None, reduction, 0.1
    ),
    "fused": fused_reduced,
    "fused, by an enum": lambda z, y, name: fused_reduced(z, y, Reduction[name]),
    "fused, by a number": lambda z, y, name: fused_reduced(z, y, Reduction[name].value),
}


@pytest.mark.parametrize("reductions", [("mean", "sum"), ("sum", "none", "mean")])
@pytest.mark.parametrize("name", REDUCING)
def test_one_line_may_change_its_reduction_from_step_to_step(name, reductions):
    def step(module, batch):
        z, y = module.net(batch[0]), batch[1].masked_fill(~kept(batch[1]), -100)
        module.truth(z, y)
        return REDUCING[name](z.flatten(0, 1), y.flatten(), next(module.reductions)).sum()

    def build():
        module = Module(step=step, batches=pairs(BATCHES))
        module.reductions = itertools.cycle(reductions)
        return module

    exact_and_untouched(build)


class EitherOrder(TokenLogProbs):
    @staticmethod
    def forward(ctx, logits, first, second):
        targets = first if len(first) == len(logits) else second
        return TokenLogProbs.forward(ctx, logits, targets)

    backward = Scaled.backward


def test_a_proof_does_not_cover_arguments_that_it_does_not_fit():
    def step(module, batch):
        module.truth(z := module.net(batch[0]), y := batch[1])
        ids = [y.flatten(), y[0]][:: 1 if module.global_step < 12 else -1]
        return -EitherOrder.apply(z.flatten(0, 1), *ids).mean()

    exact_and_untouched(lambda: Module(step=step, batches=pairs(BATCHES)))


def made_anew(z, y):
    class Local(TokenLogProbs):
        pass

    return Local.apply(z, y)


class OwnApply(TokenLogProbs):
    @classmethod
    def apply(cls, pair):
        return super().apply(*pair)


@pytest.mark.parametrize("log_probs", [made_anew, lambda z, y: OwnApply.apply((z, y))])
def test_a_function_that_cannot_be_watched_alone(log_probs):
    loss = lambda z, y: -log_probs(z.flatten(0, 1), y.flatten()).mean()  # noqa: E731
    exact_and_untouched(lambda: module_with(loss))


STACKED = {
    "a product": lambda x, keep: (x * keep).sum() / keep.sum(),
    "where": lambda x, keep: torch.where(keep, x, 0.0).sum(1).mean(),
    "masked_fill": lambda x, keep: x.double().masked_fill(~keep, 0).flatten()[None].sum(),
    "nanmean": lambda x, keep: x.where(keep, torch.nan).nanmean(),
    "nansum": lambda x, keep: (1 - x.where(keep, torch.nan).nan_to_num()).neg().nansum(),
    "reshaped": lambda x, keep: (x.reshape(-1).view_as(keep).unsqueeze(0).squeeze() * keep).mean(),
    "cast": lambda x, keep: (keep * x.contiguous().to(torch.float64).float()).mean(),
}
ALONE = {
    "indexed": lambda x, keep: x[keep].mean(),
    "a count from Python": lambda x, keep: (x * keep).sum() / int(keep.sum()),
    "a number from NumPy": lambda x, keep: (x * keep).sum() * np.float32(0.5),
    "in place": lambda x, keep: x.mul_(keep).sum(),
}


@pytest.mark.parametrize("name", STACKED | ALONE)
def test_masks_differ_from_step_to_step(name):
    loss = lambda z, y: (STACKED | ALONE)[name](each(z, y), kept(y))  # noqa: E731
    with spy(stacked, "Replay") as replays, warnings.catch_warnings():
        warnings.filterwarnings("error", ".*batching rule")
        exact_and_untouched(lambda: module_with(loss, kept))
    assert (replays.call_count < BATCHES / 2) == (name in STACKED)


def test_losses_that_are_only_added_up_are_replayed_once_for_many_steps():
    with spy(stacked, "Replay") as replays, spy(stacked.Pattern, "of") as patterns:
        exact_and_untouched(lambda: module_with(LOSSES["by hand"]))
    assert replays.call_count < BATCHES / 2
    assert not patterns.called


TO_FLOAT16 = {
    "half": lambda x, keep: x.half() * keep,
    "to": lambda x, keep: x.to(torch.float16) * keep.half(),
    "type_as": lambda x, keep: x.type_as(keep := keep.half()) * keep,
    "by name": lambda x, keep: (x * keep).sum(1, dtype=torch.float16),
    "dot": lambda x, keep: x.half().flatten().dot(keep.half().flatten()),
}


@pytest.mark.parametrize("start", [0, 12])
@pytest.mark.parametrize("name", TO_FLOAT16)
def test_a_weight_too_small_for_float16_still_keeps_its_token(name, start):
    evaluated = []

    def loss(z, y):
        losses = each(z, y)
        evaluated.extend([y] * (not z.requires_grad))
        if z.requires_grad or len(evaluated) < start:
            return (losses * kept(y)).mean()
        return TO_FLOAT16[name](losses, kept(y)).float().sum() / 1e9

    module = module_with(loss, kept)
    assert_exact(fit(module, *all_three()).last, module)


@pytest.mark.parametrize("start", [0, 12])
@pytest.mark.parametrize(
    "export", [torch.Tensor.numpy, np.asarray, np.from_dlpack, lambda x: x.detach().numpy()]
)
def test_losses_that_numpy_writes_over_get_no_figure(export, start):
    evaluated = []

    def loss(z, y):
        losses = each(z, y).cpu()
        evaluated.extend([y] * (not z.requires_grad))
        if len(evaluated) > start and not z.requires_grad:
            export(losses)[~kept(y).cpu().numpy()] = 0
        return losses.sum()

    with says("unclear which of its per-token losses"):
        assert "val/nll" not in fit(module_with(loss), *all_three()).last


def test_losses_that_numpy_only_reads_keep_their_figure():
    def loss(z, y):
        losses = each(z, y).cpu()
        np.median(losses.detach().numpy())
        return losses.mul_(kept(y).cpu()).sum()

    exact_and_untouched(lambda: module_with(loss, kept))


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_an_ordinary_loss_and_its_gradient_are_torchs_own(reduction):
    seen = []

    def step(module, batch):
        z, y = module.net(batch[0]).flatten(0, 1), batch[1].flatten().clone()
        y[::5] = -100
        loss = F.cross_entropy(z, y, reduction=reduction)
        seen.append(loss.detach().clone())
        return loss.sum()

    for callbacks in ([], all_three()):
        torch.manual_seed(0)
        fit(Module(Net(vocab=V), step, pairs(BATCHES)), *callbacks)
    half = len(seen) // 2
    assert all(map(torch.equal, seen[:half], seen[half:]))
