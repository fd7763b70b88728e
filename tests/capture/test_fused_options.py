"""A fused loss's proof holds only for the options that it was made with."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from fused_losses import kernel
from kit import Module, V, exact_and_untouched, fit, pairs, says

from ppl_callbacks import PerplexityMonitor
from ppl_callbacks.capture import fused
from ppl_callbacks.upstream.torch import argument_names

BATCHES, LATE, PAD = 40, 12, 3  # half of the batches train


def module_with(apply, option, ignored=-100):
    """`ignored` is among the targets from step `LATE` on. A -100 is in every batch."""

    def step(module, batch):
        z, y = module.net(batch[0]).flatten(0, 1), batch[1].flatten()
        y = y.masked_fill(y == PAD, PAD + 1)
        if ignored < 0 or module.global_step >= LATE:
            y[::5] = ignored
        module.truth(z, y.masked_fill(y == ignored, -100))
        return apply(z, y, option(module))

    return Module(step=step, batches=pairs(BATCHES))


def reduced(z, y, is_sum):
    return F.cross_entropy(z, y, reduction="sum" if is_sum else "mean")


def points_are_exact(module):
    """Returns how many training steps have a figure. Validation must have one."""
    logger = fit(module, PerplexityMonitor(), log_every_n_steps=1)
    points = [point for point in logger.rows if "train/nll" in point]
    for point in points:
        nats, tokens = module.sums["train"][point["step"]]
        assert (point["train/tokens"], point["train/nll"]) == (tokens, pytest.approx(nats / tokens))
    assert (logger.last["val/nll"], logger.last["val/tokens"]) == pytest.approx(
        module.expected("val")
    )
    return len(points)


HOLDERS = {  # how to put a flag in, and how to get it out
    "a dict": (lambda x: {"sum": x}, lambda holder: holder["sum"]),
    "a tuple": (lambda x: ("sum", x), lambda holder: holder[1]),
    "an object": (lambda x: SimpleNamespace(sum=x), lambda holder: holder.sum),
    "a list in a dict": (lambda x: {"flags": [x]}, lambda holder: holder["flags"][0]),
}


@pytest.mark.parametrize("name", HOLDERS)
def test_an_option_may_change_inside_a_holder(name):
    put, get = HOLDERS[name]
    apply = kernel(lambda z, y, holder: reduced(z, y, get(holder)))
    exact_and_untouched(lambda: module_with(apply, lambda m: put(m.global_step >= LATE)))


@pytest.mark.parametrize(
    ("early", "late", "loss"),
    [
        (False, True, reduced),
        (0, 1, reduced),
        (1, 0, reduced),  # a sum is also a sum divided by this 1
        (64, -1, lambda z, y, n: reduced(z, y, True) / n if n > 0 else reduced(z, y, False)),
    ],
)
def test_a_flag_in_a_tensor_lets_the_proof_lapse(early, late, loss):
    module = module_with(kernel(loss), lambda m: torch.tensor([early, late][m.global_step >= LATE]))
    with says("left out|leaves out"):
        assert points_are_exact(module) == BATCHES / 2 - 1


def test_validation_may_differ_by_an_option_that_no_argument_shows():
    apply = kernel(lambda z, y, is_training: reduced(z, y, not is_training()))
    exact_and_untouched(lambda: module_with(apply, lambda m: lambda: m.training))


def ignoring(z, y, ignore_index):
    return F.cross_entropy(z, y, ignore_index=ignore_index)


def test_an_unnamed_id_is_not_counted_once_it_appears():
    with says("left out|leaves out"):
        module = module_with(kernel(ignoring), lambda _: PAD, PAD)
        assert points_are_exact(module) == BATCHES / 2 - 1


@pytest.mark.parametrize("ignored", [-100, PAD])
def test_what_training_showed_of_ignored_targets_holds_in_validation(ignored):
    def step(module, batch):
        z, y = module.net(batch[0]).flatten(0, 1), batch[1].flatten()
        y = y.masked_fill(y == PAD, PAD + 1)
        if module.training or len(module.sums.get("val", ())) >= LATE:
            y[::5] = ignored
        module.truth(z, y.masked_fill(y == ignored, -100))
        return apply(z, y, ignored)

    apply = kernel(ignoring)
    assert points_are_exact(Module(step=step, batches=pairs(BATCHES))) == BATCHES / 2


def test_a_context_may_have_any_name():
    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(saved, logits, targets, ignore_index, chunks): ...

    class WithoutContext(Kernel):
        @staticmethod
        def forward(logits, targets, ignore_index, chunks): ...

        @staticmethod
        def setup_context(ctx, inputs, output): ...

    for function in (Kernel, WithoutContext):
        assert argument_names(function) == ["logits", "targets", "ignore_index", "chunks"]


def test_a_named_id_needs_no_batch_to_show_it():
    apply = kernel(lambda z, y, options: F.cross_entropy(z, y, reduction="sum", **options))
    assert points_are_exact(module_with(apply, lambda _: {"ignore_index": PAD}, PAD)) == BATCHES / 2


def test_a_named_id_may_change():
    def step(module, batch):
        z, y = module.net(batch[0]).flatten(0, 1), batch[1].flatten().clone()
        y[::5], y[1::5] = PAD, PAD + 1
        ignored = PAD + (module.global_step >= LATE)
        module.truth(z, y.masked_fill(y == ignored, -100))
        return apply(z, y, {"ignore_index": ignored})

    apply = kernel(lambda z, y, options: F.cross_entropy(z, y, **options))
    exact_and_untouched(lambda: Module(step=step, batches=pairs(BATCHES)))


@pytest.mark.parametrize(
    "option",
    [
        lambda m: {"chunk_size": PAD, "num_items": V - m.global_step},
        lambda m: torch.tensor(100 + m.global_step),
        lambda m: [40 + i for i in range(m.global_step)],
    ],
)
def test_sizes_and_counts_need_no_new_proof(option):
    def step(module, batch):
        z, y = module.net(batch[0]).flatten(0, 1), batch[1].flatten()
        y = y.masked_fill(y == PAD, PAD + (module.global_step < LATE))
        module.truth(z, y)
        return apply(z, y, option(module))

    apply = kernel(lambda z, y, _: reduced(z, y, True))
    with mock.patch.object(fused, "references", wraps=fused.references) as computed:
        assert points_are_exact(Module(step=step, batches=pairs(BATCHES))) == BATCHES / 2
    assert computed.call_count <= 4
