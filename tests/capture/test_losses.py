"""Ways of writing a loss: each gives the float64 figure, and leaves training as it was."""

import copy
import math
import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from kit import (
    PAD,
    Module,
    Net,
    V,
    alarms,
    assert_exact,
    cross_entropy,
    exact_and_untouched,
    fit,
    on_pairs,
    padded,
    pairs,
    reference,
    says,
    trainer,
    words,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

from ppl_callbacks import Perplexity, PerplexityMonitor, record_logits, record_loss

pytestmark = pytest.mark.devices

per_token = partial(cross_entropy, reduction="none")
needs_linear_loss = pytest.mark.skipif(
    not hasattr(F, "linear_cross_entropy"), reason="new in torch 2.13"
)


def scaled_in_place(z, y):
    loss = cross_entropy(z, y, reduction="sum")
    loss /= y.numel()
    return loss


def offloaded(z, y):
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x):
        return scaled_in_place(z, y)


def time_chunks(z, y):
    chunks = zip(z.split(7, 1), y.split(7, 1), strict=True)
    return sum(cross_entropy(a, b, reduction="sum") for a, b in chunks) / y.numel()


def checkpointed_chunks(z, y, reentrant):
    chunks = zip(z.split(2), y.split(2), strict=True)
    return sum(checkpoint(cross_entropy, a, b, use_reentrant=reentrant) for a, b in chunks) / 2


def with_own_metric(z, y):
    Perplexity().update(z[:1], y[:1])
    return cross_entropy(z, y)


LOSSES = {
    "module": lambda z, y: nn.CrossEntropyLoss()(z.transpose(1, 2), y),
    "keywords": lambda z, y: F.cross_entropy(target=y.flatten(), input=z.flatten(0, 1)),
    "nll_loss": lambda z, y: F.nll_loss(z.log_softmax(-1).transpose(1, 2), y),
    "a part at a lower weight": lambda z, y: (
        cross_entropy(z, y.where(y % 2 == 0, -100))
        + 0.1 * cross_entropy(z, y.where(y % 2 == 1, -100))
    ),
    "smoothing": partial(cross_entropy, label_smoothing=0.2),
    "class weights": lambda z, y: cross_entropy(z, y, weight=torch.linspace(0.1, 2, V).to(z)),
    "weighted nll_loss": lambda z, y: F.nll_loss(
        F.log_softmax(z.flatten(0, 1), -1), y.flatten(), torch.linspace(0.1, 2, V).to(z)
    ),
    "z-loss": lambda z, y: cross_entropy(z, y) + 0.01 * z.logsumexp(-1).square().mean(),
    "scaled in place": scaled_in_place,
    "offloaded, and scaled in place": offloaded,
    "chunks along time": time_chunks,
    "each position": lambda z, y: sum(map(F.cross_entropy, z.unbind(1), y.unbind(1))) / z.shape[1],
    "checkpointed chunks": partial(checkpointed_chunks, reentrant=False),
    "reentrant chunks": partial(checkpointed_chunks, reentrant=True),
    "focal": lambda z, y: ((1 - (-(x := per_token(z, y))).exp()) ** 2 * x).mean(),
    "scored twice": lambda z, y: (
        cross_entropy(z.detach(), y),
        cross_entropy(z, y, label_smoothing=0.1),
    )[1],
    "soft second loss": lambda z, y: (
        cross_entropy(z, y) + 0.1 * F.cross_entropy(z[0], z[1].softmax(-1))
    ),
    "second head": lambda z, y: cross_entropy(z, y) + cross_entropy(z[..., :9], y % 9),
    "look-ahead head": lambda z, y: (
        cross_entropy(z, y) + 0.3 * cross_entropy(2 * z[:, :-1], y[:, 1:])
    ),
    "beside the metric": with_own_metric,
    "by gather": lambda z, y: -z.log_softmax(-1).gather(-1, y[..., None]).mean(),
    "by indexing": lambda z, y: (
        -z.flatten(0, 1).log_softmax(1)[range(y.numel()), y.flatten()].mean()
    ),
    "by logsumexp": lambda z, y: (z.logsumexp(-1) - z.gather(-1, y[..., None])[..., 0]).mean(),
    "less its logsumexp": lambda z, y: (
        -(z - z.logsumexp(-1, True)).take_along_dim(y[..., None], -1).mean()
    ),
    "log of softmax": lambda z, y: -z.softmax(-1).gather(-1, y[..., None]).log().mean(),
}


@pytest.mark.parametrize("name", LOSSES)
def test_losses(name):
    report = exact_and_untouched(lambda: Module(step=on_pairs(LOSSES[name]), batches=pairs(10)))
    assert alarms(report) == []


def masked_in_place(x, keep):
    x = x.clone()
    x[~keep] = 0
    return x.sum() / keep.sum()


MASKS = {
    "product": lambda x, keep: (x * keep).sum() / keep.sum(),
    "mask first": lambda x, keep: torch.sum(keep.float() * x.float()) / keep.sum(),
    "dot": lambda x, keep: x.flatten() @ keep.flatten().float() / keep.sum(),
    "indexing": lambda x, keep: x[keep].mean(),
    "nonzero": lambda x, keep: x[keep.nonzero(as_tuple=True)].mean(),
    "masked_select": lambda x, keep: x.masked_select(keep).mean(),
    "masked_fill": lambda x, keep: x.masked_fill(~keep, 0).sum() / keep.sum(),
    "where": lambda x, keep: torch.where(keep, x, 0).sum() / keep.sum(),
    "where not": lambda x, keep: torch.where(~keep, torch.zeros_like(x), x).sum() / keep.sum(),
    "where method": lambda x, keep: x.where(keep, 0).sum() / keep.sum(),
    "assignment": masked_in_place,
    "in place": lambda x, keep: x.clone().mul_(keep).sum() / keep.sum(),
    "by row": lambda x, keep: ((x * keep).sum(1) / keep.sum(1)).mean(),
    "transposed": lambda x, keep: (x.T * keep.T).sum() / keep.sum(),
    "made contiguous": lambda x, keep: (
        (x.T.contiguous().view(-1) * keep.T.flatten()).sum() / keep.sum()
    ),
    "by keyword": lambda x, keep: (
        (torch.cat(tensors=x.unbind()) * keep.flatten()).sum() / keep.sum()
    ),
    "row slices": lambda x, keep: torch.cat(
        [r[:n] for r, n in zip(x, keep.sum(1), strict=True)]
    ).mean(),
    "rows, then cells": lambda x, keep: (x[keep[:, 0]] * keep[keep[:, 0]]).sum() / keep.sum(),
    "logsumexp": lambda x, keep: x[keep].logsumexp(0),
    "logged unmasked": lambda x, keep: (x.mean(), (x * keep).sum() / keep.sum())[1],
}


@pytest.mark.parametrize("chunks", [1, 3])
@pytest.mark.parametrize("name", MASKS)
def test_a_mask_after_the_loss(name, chunks):
    def step(module, batch):
        z, y = module.net(batch["input_ids"])[:, :-1], batch["input_ids"][:, 1:]
        module.truth(z, batch["labels"][:, 1:])
        parts = zip(z.flatten(0, 1).chunk(chunks), y.flatten().chunk(chunks), strict=True)
        losses = torch.cat([per_token(a, b) for a, b in parts]).view(y.shape)
        return MASKS[name](losses, batch["attention_mask"][:, 1:].bool())

    assert alarms(exact_and_untouched(lambda: Module(step=step, batches=padded(10)))) == []


def running_sum(module, batch, buffer=False):
    """A loop over time, as in a hand-written recurrent model."""
    z, y = module.net(batch["input_ids"])[:, :-1], batch["input_ids"][:, 1:]
    module.truth(z, batch["labels"][:, 1:])
    keep, total = batch["attention_mask"][:, 1:], z.new_zeros(y.shape) if buffer else 0
    for t in range(y.shape[1]):
        if buffer:
            total[:, t] = per_token(z[:, t], y[:, t])
        else:
            total = total + per_token(z[:, t], y[:, t]) * keep[:, t]
    return (total * keep if buffer else total).sum() / keep.sum()


def ignoring_pad(module, batch):
    z, y = module.net(batch["input_ids"])[:, :-1], batch["input_ids"][:, 1:]
    module.truth(z, batch["labels"][:, 1:])
    return cross_entropy(z, y, ignore_index=PAD)


def gathered(module, batch):
    z, y = module.net(batch["input_ids"])[:, :-1], batch["labels"][:, 1:]
    module.truth(z, y)
    return F.cross_entropy(z[y >= 0], y[y >= 0])


def fused(module, batch, **options):
    hidden, y = module.net.hidden(batch["input_ids"])[:, :-1], batch["labels"][:, 1:]
    head = module.net.head
    module.truth(F.linear(hidden, head.weight, head.bias), y)
    return F.linear_cross_entropy(
        hidden.flatten(0, 1), head.weight, y.flatten(), linear_bias=head.bias, **options
    )


def by_hand(module, batch, record):
    z, y = module.net(batch["input_ids"])[:, :-1], batch["labels"][:, 1:]
    module.truth(z, y)
    nats = -z.log_softmax(-1).gather(-1, y.clamp(min=0)[..., None])[..., 0]
    loss = nats[y >= 0].mean()
    record(z, y, nats, loss)
    return loss + 0 * cross_entropy(z[:1], y[:1])  # a record replaces automatic capture


@pytest.mark.parametrize(
    "step",
    [
        ignoring_pad,
        running_sum,
        partial(running_sum, buffer=True),
        gathered,
        pytest.param(fused, marks=needs_linear_loss),
        pytest.param(partial(fused, label_smoothing=0.1), marks=needs_linear_loss),
        partial(by_hand, record=lambda z, y, nats, loss: record_logits(z, y)),
        partial(by_hand, record=lambda z, y, nats, loss: [*map(record_logits, z, y)]),
        partial(by_hand, record=lambda z, y, nats, loss: record_loss(nats, y, V)),
        partial(by_hand, record=lambda z, y, nats, loss: record_loss(loss, y, V)),
    ],
)
def test_padded_steps(step):
    assert alarms(exact_and_untouched(lambda: Module(step=step, batches=padded(10)))) == []


@pytest.mark.parametrize("precision", ["bf16-true", "bf16-mixed"])
@pytest.mark.parametrize(
    "loss",
    [
        cross_entropy,
        lambda z, y: F.nll_loss(z.log_softmax(-1).view(-1, V), y.flatten()),
        lambda z, y: per_token(z, y).mean(),
        LOSSES["by gather"],
        LOSSES["by logsumexp"],
        LOSSES["log of softmax"],
    ],
)
def test_half_precision_losses_are_not_rounded(loss, precision):
    report = exact_and_untouched(
        lambda: Module(step=on_pairs(loss), batches=pairs(10)), precision=precision
    )
    assert alarms(report) == []


class Distilled(Module):
    def __init__(self):
        super().__init__(step=self.two_passes)
        self.teacher = Net().requires_grad_(False)

    @staticmethod
    def two_passes(module, batch):
        cross_entropy(module.teacher(batch[0]), batch[1])
        return on_pairs()(module, batch)


def test_a_frozen_teacher_is_left_out():
    assert alarms(exact_and_untouched(Distilled)) == []


def test_with_no_training_a_frozen_teacher_is_still_left_out():
    [result] = trainer(PerplexityMonitor()).validate(module := Distilled(), verbose=False)
    assert_exact(result, module, ["val"])


def test_two_passes_that_cannot_be_told_apart_give_no_figure():
    module = Distilled().requires_grad_()
    with says("same targets twice"):
        assert trainer(PerplexityMonitor()).validate(module, verbose=False) == [{}]


def test_an_unseen_loss_is_said_once_with_the_line_to_add():
    module = Module(step=on_pairs(lambda z, y: z.logsumexp(-1).mean()), batches=pairs(40))
    with warnings.catch_warnings(), says(r"record_logits\(logits, targets\)") as said:
        warnings.filterwarnings("error", ".*record_logits")
        logger = fit(module, PerplexityMonitor(), log_every_n_steps=2)
    assert len(said) == 1
    assert logger.rows == []


def test_nll_loss_on_raw_logits_gives_no_figure():
    module = Module(step=on_pairs(lambda z, y: F.nll_loss(z.flatten(0, 1), y.flatten())))
    with says("not log-probabilities"):
        assert fit(module, PerplexityMonitor()).rows == []


def test_a_classifier_is_told_that_it_is_no_language_model():
    batches = [(torch.randn(8, 5), torch.randint(3, (8,))) for _ in range(4)]
    with says("class labels"):
        assert fit(Module(nn.Linear(5, 3), batches=batches), PerplexityMonitor()).rows == []


@pytest.mark.parametrize("first", [0, 1])
def test_steps_that_now_and_then_score_twice_or_score_something_else(first):
    def step(module, batch):
        turn = (module.global_step + first) % 3
        if turn == 2:
            return cross_entropy(module.net(batch[0])[..., :7], batch[1] % 7)
        if turn == 1:
            cross_entropy(module.net(batch[0]).detach(), batch[1])
        return on_pairs()(module, batch)

    module = Module(step=step, batches=pairs(16))
    assert_exact(fit(module, PerplexityMonitor(), limit_val_batches=0).last, module, ["train"])


@pytest.mark.parametrize("stride", [0, 1])
def test_chunks_of_rows_that_overlap_are_no_second_pass(stride):
    rows = words().as_strided((4, 25), (stride, 1))
    loss = on_pairs(lambda z, y: sum(map(cross_entropy, z.chunk(2), y.chunk(2))) / 2)
    module = Module(step=loss, batches=[(rows[:, :-1], rows[:, 1:])] * 4)
    assert_exact(fit(module, PerplexityMonitor()).last, module)


def test_a_line_that_turns_to_other_targets_leaves_those_steps_out():
    def step(module, batch):
        logits, is_usual = module.net(batch[0]), module.global_step < 8
        if is_usual:
            module.truth(logits, batch[1])
        return cross_entropy(logits, batch[1] if is_usual else batch[1].flip(1))

    module = Module(step=step, batches=pairs(20))
    with says("leaves out 2 of the 10 batches.*as earlier steps did"):
        logged = fit(module, PerplexityMonitor(), limit_val_batches=0).last
    assert_exact(logged, module, ["train"])


def test_an_op_that_cannot_be_followed_costs_validation_its_figure():
    module = Module(step=on_pairs(lambda z, y: per_token(z, y).logcumsumexp(0)[-1]))
    with says("unclear which of its per-token losses"):
        logged = fit(module, PerplexityMonitor()).last
    assert_exact(logged, module, ["train"])  # there autograd tells
    assert "val/nll" not in logged


def test_losses_that_are_never_summed_may_be_masked_later():
    module = Module(step=on_pairs(per_token))
    with says("unclear which of its per-token losses"):
        assert trainer(PerplexityMonitor()).validate(module, verbose=False) == [{}]


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("keep", [lambda x: x, torch.detach, lambda x: x.cpu().numpy(), None])
@pytest.mark.parametrize(
    "part", [lambda x, y: x.view_as(y)[:, 0], lambda x, y: x[y.flatten() > 50]]
)
def test_a_statistic_beside_kept_losses_is_no_figure(part, keep, trains):
    kept = []

    def loss(z, y):
        if z.requires_grad:
            return cross_entropy(z, y)
        losses = per_token(z, y)
        kept.extend([keep(losses)] if keep else [])
        return part(losses, y).mean()

    module, run = Module(step=on_pairs(loss)), trainer(PerplexityMonitor())
    with says("no validation perplexity" if keep else ""):
        run.fit(module) if trains else run.validate(module)
    assert ("val/nll" in run.logger.last) == (keep is None)


def test_validation_may_use_the_helper_that_training_only_logs():
    class Smoothed(Module):
        def training_step(self, batch, batch_idx):
            logits = self.net(batch[0])
            cross_entropy(logits.detach(), batch[1])
            self.truth(logits, batch[1])
            return F.cross_entropy(logits.mT, batch[1], label_smoothing=0.1)

        def validation_step(self, batch, batch_idx):
            self.truth(logits := self.net(batch[0]), batch[1])
            cross_entropy(logits, batch[1])

    assert alarms(exact_and_untouched(Smoothed)) == []


def test_a_loss_under_vmap_is_left_alone():
    module = Module(step=on_pairs(lambda z, y: torch.vmap(F.cross_entropy)(z, y).mean()))
    with says("record_logits"):
        fit(module, PerplexityMonitor())
    assert module.global_step == 2


def test_a_look_ahead_head_is_left_out_of_a_time_major_step():
    loss = on_pairs(lambda z, y: cross_entropy(z, y) + 0.3 * cross_entropy(2 * z[:-1], y[1:]))
    batches = [(x.T.contiguous(), y.T.contiguous()) for x, y in pairs(rows=9)]
    module = Module(step=loss, batches=batches)
    assert_exact(fit(module, PerplexityMonitor()).last, module)


def test_heads_that_take_turns_are_both_counted():
    def step(module, batch):
        logits = module.net[module.global_step % 2](batch[0])
        module.truth(logits, batch[1])
        return cross_entropy(logits, batch[1])

    module = Module(nn.ModuleList([Net(), Net()]), step, pairs(24))
    assert_exact(fit(module, PerplexityMonitor()).last, module)


def test_after_the_surveys_no_function_mode_is_on():
    module, depths = Module(batches=pairs(12)), []
    module.net.mixer.register_forward_hook(
        lambda *_: depths.append(torch._C._len_torch_function_stack())
    )
    fit(module, PerplexityMonitor(), limit_val_batches=0)
    assert depths == [1, 1, 1, 0, 0, 0]


@pytest.mark.cpu_only
def test_kept_and_saved_losses_carry_nothing_of_ours():
    kept = []

    def loss(z, y):
        kept.append(losses := per_token(z, y))
        torch.save(losses.detach(), "saved.pt")
        kept.extend([torch.load("saved.pt", weights_only=True), copy.deepcopy(losses.detach())])
        assert "Followed" not in repr(losses)
        return losses.mean()

    assert alarms(exact_and_untouched(lambda: Module(step=on_pairs(loss), batches=pairs(12)))) == []
    assert {(type(x), *vars(x)) for x in kept} == {(torch.Tensor,)}


@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1}])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_the_users_validation_loss_is_the_same_bit_for_bit(reduction, options, precision):
    losses = []

    def step(module, batch):
        z, y = module.net(batch["input_ids"])[:, :-1], batch["labels"][:, 1:]
        losses.append(F.cross_entropy(z.mT, y, reduction=reduction, **options).flatten())
        losses.append(cross_entropy(z, y, reduction=reduction, **options).flatten())

    # With `z.mT`, CUDA adds up the rows in any order. Two give the same sum either way.
    module = Module(step=step, batches=padded(12, rows=2))
    trainer(precision=precision).validate(module, verbose=False)
    trainer(PerplexityMonitor(), precision=precision).validate(module, verbose=False)
    assert torch.equal(torch.cat(losses[:12]), torch.cat(losses[12:]))


@pytest.mark.cpu_only
def test_evaluation_is_exact_at_a_vocabulary_of_256_000():
    """Sure of one class, a float32 softmax on the CPU loses the many small terms beside it."""
    built = Net(vocab=256_000, width=4)
    with torch.no_grad():
        built.head.weight.mul_(0.1), built.head.bias.zero_().index_fill_(0, torch.tensor(0), 17.0)
    module = Module(built, batches=pairs(2, rows=2, length=12))
    with torch.no_grad():
        z, y = built(module.batches[1][0]), module.batches[1][1]
    assert abs(cross_entropy(z, y) - reference(z, y)[0] / y.numel()) > 4e-5
    assert_exact(trainer(PerplexityMonitor()).validate(module, verbose=False)[0], module, ["val"])


@pytest.mark.cpu_only
def test_records_do_nothing_outside_a_step_and_check_their_input_inside():
    assert record_logits(torch.zeros(3), torch.zeros(7)) is None
    for record, message in [
        (lambda z, y: record_logits(z, y[:, 1:]), "Expected logits of shape"),
        (lambda z, y: record_logits(z, y + V), f"from 0 to {V - 1}"),
        (lambda z, y: record_loss(z.sum(), y.float(), V), "integer token ids"),
        (lambda z, y: record_loss(z, y, V), "shaped like the targets"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            fit(Module(step=on_pairs(record)), PerplexityMonitor())


def test_a_target_of_probability_zero_logs_inf():
    def loss(z, y):
        return cross_entropy(z.index_fill(-1, y[0, :1], -math.inf), y)

    module = Module(step=on_pairs(loss))
    assert trainer(PerplexityMonitor()).validate(module, verbose=False)[0]["val/ppl"] == math.inf


@pytest.mark.cpu_only
def test_the_model_can_be_copied_between_steps():
    class Copies(Module):
        def on_train_batch_end(self, *_):
            self.sums["copy"] = [
                reference(copy.deepcopy(self.net)(self.batches[0][0]), self.batches[0][1])
            ]
            assert not any(m._forward_pre_hooks for m in self.modules())

    assert_exact(fit(module := Copies(), PerplexityMonitor()).last, module)
