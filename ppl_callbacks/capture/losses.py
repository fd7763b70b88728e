"""Reading a call of torch's own losses: what it scored, and its true NLL."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling

from ppl_callbacks.capture.logits import Logits, classes_last, flat_targets
from ppl_callbacks.capture.notes import Call
from ppl_callbacks.capture.refusals import Refusal
from ppl_callbacks.capture.tags import tag_of
from ppl_callbacks.capture.trail import ALTERED, FULL_PRECISION, LOG_PROBS, Trail
from ppl_callbacks.tensors import detached, full_tensor, is_sharded
from ppl_callbacks.totals import IGNORE_INDEX
from ppl_callbacks.upstream.torch import LOSS_FUNCTIONS, saved_log_probs

REDUCTIONS = ("none", "mean", "sum")  # as torch numbers them
# On the CPU, torch's float32 softmax is 6e-5 nats off at V = 128,000, and in proportion below.
MAX_EXACT_CPU_CLASSES = 1 << 15
NORMALISED_WITHIN = 0.25  # nats. bfloat16 log-probabilities come within 0.05; logits miss by ln V
SAMPLED_ROWS = 8

nll_loss = LOSS_FUNCTIONS.nll_loss_nd  # taken before any step replaces it


@dataclass
class Loss:
    """The arguments of `cross_entropy`, `nll_loss` or `linear_cross_entropy`."""

    given: Tensor
    targets: Tensor
    class_weights: Tensor | None
    reduction: str
    ignore_index: int
    smoothing: float
    takes_log_probs: bool = False
    head: Tensor | None = None
    bias: Tensor | None = None

    @property
    def logits(self) -> Logits:
        return Logits(classes_last(self.given), self.head, self.bias)

    def can_run_in_halves(self) -> bool:
        """Whether `run_in_halves` gives torch's own result, bit for bit, and an exact NLL."""
        if self.takes_log_probs or self.head is not None or self.class_weights is not None:
            return False
        given = self.given
        if given.ndim < 2 or is_sharded(given) or _is_too_wide(given.shape[1], given):
            return False
        return given.dtype in FULL_PRECISION or _is_upcast(given)

    def run_in_halves(self) -> tuple[Tensor, Tensor]:
        """The result of `cross_entropy` and its log-probabilities, which evaluation never saves."""
        given = self.given if self.given.dtype in FULL_PRECISION else self.given.float()
        log_probs = given.log_softmax(1)
        result = self._picked(log_probs, self.reduction)
        if self.smoothing:
            ignored = self.targets == self.ignore_index
            rest = log_probs.sum(1).neg().masked_fill_(ignored, 0.0)
            rest = rest if self.reduction == "none" else rest.sum()
            rest = rest / ignored.logical_not().sum() if self.reduction == "mean" else rest
            result = (1 - self.smoothing) * result + rest * (self.smoothing / given.shape[1])
        return result, log_probs

    def _picked(self, log_probs: Tensor, reduction: str = "none") -> Tensor:
        if is_compiling():
            options = (None, None, self.ignore_index, None, reduction)
            return F.nll_loss(log_probs, self.targets, *options)
        number = REDUCTIONS.index(reduction)
        return nll_loss(log_probs, self.targets, None, number, self.ignore_index)

    def read(self, result: Tensor, log_probs: Tensor | None, training: bool, rows: bool) -> Call:
        """Take the NLL from a finished call, as cheaply as can be exact.

        `rows` asks for each token's own NLL, even at the cost of applying a head again.
        """
        given, head, targets = self.given, self.head, flat_targets(self.targets, self.ignore_index)
        classes = given.shape[min(1, given.ndim - 1)] if head is None else head.shape[0]
        call = Call(targets, targets, "none", classes, head=head)
        if self.takes_log_probs and not is_sharded(given):
            nats = _from_log_probs(call, classes_last(given), tag_of(given))
        elif (log_probs := self._log_probs(result, log_probs, training)) is not None:
            nats = self._picked(detached(log_probs))
        elif self._result_will_do(classes, training, rows):
            nats = full_tensor(detached(result)).clone()  # users scale their loss in place
            call.reduction = self.reduction
        else:
            nats = self.logits.nats(targets)
        call.nats = nats.flatten() if nats.ndim != 1 and call.reduction == "none" else nats
        if self.class_weights is not None:
            dropped = self.class_weights[targets.clamp(min=0)] == 0
            call.targets = targets.masked_fill(dropped, IGNORE_INDEX)
        return call

    def _log_probs(self, result: Tensor, own: Tensor | None, training: bool) -> Tensor | None:
        """Those that torch has computed already, if they are exact."""
        if not training or self.head is not None or is_compiling() or is_sharded(self.given):
            return own
        saved = saved_log_probs(result)
        return saved if saved is not None and saved.dtype in FULL_PRECISION else None

    def _result_will_do(self, classes: int, training: bool, rows: bool) -> bool:
        if self.class_weights is not None or self.smoothing or (rows and self.reduction != "none"):
            return False
        if self.head is not None:  # applying the head again would add a third to the step
            return True
        is_narrow = training or not _is_too_wide(classes, self.given)
        exact = self.given.dtype in FULL_PRECISION and is_narrow
        return exact and (training or self.reduction == "none")


def loss_of(name: str, args: Any, kwargs: dict[str, Any]) -> Loss | None:
    """For an op of `LOSSES`. None if it does not score token ids."""
    loss = _READERS[name](*args, **kwargs)
    if loss.targets.is_floating_point() or (loss.head is not None and loss.head.ndim != 2):
        return None
    if name in ("nll_loss", "nll_loss_nd"):
        loss.takes_log_probs = True
    return loss


# Each of these takes the arguments of torch's own function.


def _of_kernel(
    input: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = 1,
    ignore_index: int = IGNORE_INDEX, label_smoothing: float = 0.0,
) -> Loss:  # fmt: skip
    return Loss(input, target, weight, REDUCTIONS[reduction], ignore_index, label_smoothing)


def _of_functional(
    input: Tensor, target: Tensor, weight: Tensor | None = None, size_average: bool | None = None,
    ignore_index: int = IGNORE_INDEX, reduce: bool | None = None, reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Loss:  # fmt: skip
    if reduce is not None or size_average is not None:
        reduction = "none" if reduce is False else "sum" if size_average is False else "mean"
    return Loss(input, target, weight, reduction, ignore_index, label_smoothing)


def _of_linear(
    input: Tensor, linear_weight: Tensor, target: Tensor, *, linear_bias: Tensor | None = None,
    weight: Tensor | None = None, reduction: str = "mean", ignore_index: int | None = None,
    label_smoothing: float = 0.0, **_: Any,
) -> Loss:  # fmt: skip
    ignored = IGNORE_INDEX if ignore_index is None else ignore_index
    options = (weight, reduction, ignored, label_smoothing)
    return Loss(input, target, *options, False, linear_weight, linear_bias)


_READERS: dict[str, Callable[..., Loss]] = {
    "cross_entropy": _of_functional,
    "nll_loss": _of_functional,
    "cross_entropy_loss": _of_kernel,
    "nll_loss_nd": _of_kernel,
    "linear_cross_entropy": _of_linear,
}


def is_ordinary(
    logits: Tensor, targets: Tensor, weight: Tensor | None = None, reduction: int = 1,
    ignore_index: int = IGNORE_INDEX, smoothing: float = 0.0,
) -> bool:  # fmt: skip
    """Whether these arguments of `cross_entropy_loss` are those of most steps.

    In float32 it is then a `log_softmax` and an `nll_loss`, bit for bit, and the first is exact.
    In half precision the logits must be read again.
    """
    return (
        type(logits) is type(targets) is Tensor
        and targets.dtype is torch.int64
        and logits.ndim == 2
        and targets.ndim == 1
        and weight is None
        and ignore_index == IGNORE_INDEX
        and not smoothing
        and (
            not _is_too_wide(logits.shape[1], logits)
            if logits.dtype is torch.float32
            else logits.dtype not in FULL_PRECISION and not _is_upcast(logits)
        )
    )


def _is_upcast(logits: Tensor) -> bool:
    """Autocast on the CPU upcasts the logits itself. Elsewhere they stay in half precision."""
    return logits.is_cpu and torch.is_autocast_enabled("cpu")


def _is_too_wide(classes: int, logits: Tensor) -> bool:
    return classes > MAX_EXACT_CPU_CLASSES and logits.is_cpu


def _from_log_probs(call: Call, log_probs: Tensor, trail: Any) -> Tensor:
    """The NLL for `nll_loss`, which takes whatever it is given."""
    holds = trail.holds if isinstance(trail, Trail) else None
    if holds == ALTERED:
        call.refusal = Refusal.ALTERED_LOG_PROBS
    elif holds == LOG_PROBS and trail.rounded_from is not None:
        return Logits(classes_last(trail.rounded_from)).nats(call.targets)
    elif call.targets.shape[0]:
        sample = log_probs.detach()
        while sample.ndim > 2:
            sample = sample[0]
        if sample.ndim == 2:
            sample = sample[:: max(1, sample.shape[0] // SAMPLED_ROWS)]
        call.refusal = Refusal.NOT_LOG_PROBS
        call.only_if = sample.float().logsumexp(-1).abs().min() > NORMALISED_WITHIN
    ids = call.targets.clamp(min=0).view(*log_probs.shape[:-1], 1)
    picked = log_probs.detach().gather(-1, ids).flatten()
    return picked.to(torch.promote_types(picked.dtype, torch.float32)).neg()


def unfused(see: Callable, loss: Loss) -> Tensor:
    """`linear_cross_entropy` with no `options`, as torch runs it: a head, and then the loss."""
    logits = see(F.linear, (loss.given, loss.head, loss.bias), {})
    options = {
        "weight": loss.class_weights,
        "ignore_index": loss.ignore_index,
        "reduction": loss.reduction,
        "label_smoothing": loss.smoothing,
    }
    return see(F.cross_entropy, (logits, loss.targets), options)
