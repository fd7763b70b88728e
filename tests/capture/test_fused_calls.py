"""The ways in which a fused loss is called: saved, by keyword, as an op, or inside a wrapper."""

from functools import partial
from unittest import mock

import fused_losses
import pytest
import torch
import torch.nn.functional as F
from fused_losses import TokenLogProbs
from kit import (
    Module,
    alarms,
    all_three,
    assert_exact,
    cross_entropy,
    exact_and_untouched,
    fit,
    pairs,
    says,
    trainer,
)
from torch.utils.checkpoint import checkpoint

from ppl_callbacks import PerplexityMonitor


class WithSetup(TokenLogProbs):
    """In the newer style, whose `forward` gets no context."""

    @staticmethod
    def forward(logits, targets):
        with torch._C.DisableTorchFunction():
            return logits.log_softmax(-1).gather(-1, targets[:, None])[:, 0]

    @staticmethod
    def setup_context(ctx, inputs, output):
        logits, targets = inputs
        with torch._C.DisableTorchFunction():
            ctx.save_for_backward(F.one_hot(targets, logits.shape[-1]) - logits.softmax(-1))


class Inherited(TokenLogProbs):
    pass


class RowMeans(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, targets):
        with torch._C.DisableTorchFunction():
            ctx.gradient = logits.softmax(-1) - F.one_hot(targets, logits.shape[-1])
            return -logits.log_softmax(-1).gather(-1, targets[..., None]).mean((1, 2))

    @staticmethod
    def backward(ctx, gradient):
        return ctx.gradient * gradient[:, None, None] / ctx.gradient.shape[1], None


@torch.library.custom_op("tests::log_probs", mutates_args=())
def as_an_op(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return WithSetup.forward(logits, targets)


as_an_op.register_autograd(WithSetup.backward, setup_context=WithSetup.setup_context)


def beside_a_gradient(z, y):
    torch.func.grad(lambda z: WithSetup.apply(z, y).sum())(z.detach())
    return WithSetup.apply(z, y)


CALLS = {
    "saved": TokenLogProbs.apply,
    "saved, with setup_context": WithSetup.apply,
    "saved, inherited": Inherited.apply,
    "by keyword": lambda z, y: TokenLogProbs.apply(z, targets=y),
    "an op": as_an_op,
    "an op by its name": torch.ops.tests.log_probs,
    "checkpointed": partial(checkpoint, lambda z, y: TokenLogProbs.apply(z, y), use_reentrant=True),
    "checkpointed, saved": partial(checkpoint, TokenLogProbs.apply, use_reentrant=True),
    "beside torch.func": beside_a_gradient,
}


def module_with(log_probs, also=lambda z, y: None):
    def step(module, batch):
        module.truth(z := module.net(batch[0]), y := batch[1])
        also(z, y)
        return -log_probs(z.flatten(0, 1), y.flatten()).mean()

    return Module(step=step, batches=pairs(12))


@pytest.mark.parametrize("name", CALLS)
def test_each_call_is_exact_and_leaves_no_trace(name):
    functions = (TokenLogProbs, WithSetup, Inherited)
    before = [dict(vars(function)) for function in functions]
    report = exact_and_untouched(lambda: module_with(CALLS[name]))
    assert alarms(report) == []
    assert "loss-too-high" in report.checked
    assert "labels-misaligned" in (report.not_checked if "checkpointed" in name else report.checked)
    assert [dict(vars(function)) for function in functions] == before


@pytest.mark.parametrize("name", CALLS)
def test_a_statistic_is_not_taken_for_the_loss_in_evaluation_alone(name):
    module = module_with(CALLS[name], also=lambda z, y: cross_entropy(z[:1], y[:1]))
    assert_exact(trainer(PerplexityMonitor()).validate(module, verbose=False)[0], module, ["val"])


def test_a_saved_apply_that_takes_the_head_is_exact(monkeypatch):
    saved = mock.Mock(apply=fused_losses.HeadAndLoss.apply)
    monkeypatch.setattr(fused_losses, "HeadAndLoss", saved)

    def step(module, batch):
        hidden, weight = module.net.hidden(batch[0]), module.net.head.weight
        module.truth(hidden.detach() @ weight.detach().T, batch[1])
        return fused_losses.head_and_loss(hidden, weight, batch[1])

    def build():
        (module := Module(step=step, batches=pairs(12))).net.head.bias = None
        return module

    assert alarms(exact_and_untouched(build)) == []


@pytest.mark.parametrize(
    "loss", [cross_entropy, lambda z, y: -TokenLogProbs.apply(z.flatten(0, 1), y.flatten()).mean()]
)
@pytest.mark.parametrize("chunks", [2, 5])
def test_chunks_that_a_backward_pass_runs_again_keep_their_order(loss, chunks):
    def step(module, batch):
        module.truth(z := module.net(batch[0]), y := batch[1])
        parts = zip(z.chunk(chunks, 1), y.chunk(chunks, 1), strict=True)
        return sum(checkpoint(loss, *part, use_reentrant=True) for part in parts) / chunks

    assert alarms(exact_and_untouched(lambda: Module(step=step, batches=pairs(24)))) == []


def test_a_function_that_cannot_be_watched_does_not_end_training(monkeypatch):
    class Sealed(type(torch.autograd.Function)):
        def __setattr__(cls, name, value):
            if name == "forward":
                raise AttributeError("sealed")
            super().__setattr__(name, value)

    class Loss(TokenLogProbs, metaclass=Sealed):
        pass

    monkeypatch.delenv("PPL_CALLBACKS_STRICT")
    with says("switched off"):
        logged = fit(module := module_with(Loss.apply), PerplexityMonitor()).last
    assert module.global_step == 6
    assert "train/nll" not in logged


def test_a_value_for_each_row_is_refused():
    step = lambda module, batch: RowMeans.apply(module.net(batch[0]), batch[1]).mean()  # noqa: E731
    with says("not the plain cross-entropy"):
        logged = fit(Module(step=step, batches=pairs(12)), *all_three()).last
    assert not {"train/nll", "val/nll"} & {*logged}


@torch.library.custom_op("tests::smoothed", mutates_args=())
def smoothed(logits: torch.Tensor, targets: torch.Tensor, *, smoothing: float) -> torch.Tensor:
    with torch._C.DisableTorchFunction():
        return -F.cross_entropy(logits, targets, reduction="none", label_smoothing=smoothing)


def save_for_smoothed(ctx, inputs, keyword_only_inputs, output):
    WithSetup.setup_context(ctx, inputs, output)


smoothed.register_autograd(WithSetup.backward, setup_context=save_for_smoothed)


def test_a_proof_does_not_outlive_an_ops_keyword_only_option():
    module = module_with(lambda z, y: smoothed(z, y, smoothing=0.2 * (module.global_step >= 4)))
    with says("not the plain cross-entropy"):
        logger = fit(module, PerplexityMonitor(), log_every_n_steps=1, limit_val_batches=0)
    expected = [module.expected("train", slice(i, i + 1))[0] for i in range(4)]
    assert logger.curve("train/nll") == pytest.approx(expected, abs=2e-5)
