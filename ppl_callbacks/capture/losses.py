"""Reading a call of torch's own losses: what it scored, and its true NLL."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ppl_callbacks.capture.logits import Logits, classes_last, flat_targets
from ppl_callbacks.capture.notes import Call
from ppl_callbacks.capture.ops import tag_of
from ppl_callbacks.capture.refusals import Refusal
from ppl_callbacks.capture.trail import ALTERED, FULL_PRECISION, LOG_PROBS, Trail
from ppl_callbacks.tensors import full_tensor, is_sharded
from ppl_callbacks.totals import IGNORE_INDEX
from ppl_callbacks.upstream.torch import LOSS_FUNCTIONS, saved_log_probs

PARAMETERS = {
    "cross_entropy": (
        "input", "target", "weight", "size_average", "ignore_index", "reduce", "reduction",
        "label_smoothing",
    ),
    "cross_entropy_loss": (
        "input", "target", "weight", "reduction", "ignore_index", "label_smoothing",
    ),
    "linear_cross_entropy": ("input", "linear_weight", "target"),
}  # fmt: skip
PARAMETERS["nll_loss"] = PARAMETERS["cross_entropy"]
PARAMETERS["nll_loss_nd"] = PARAMETERS["cross_entropy_loss"]
REDUCTIONS = ("none", "mean", "sum")  # as torch numbers them
# On the CPU, torch's float32 softmax is 6e-5 nats off at V = 128,000, and in proportion below.
MAX_EXACT_CPU_CLASSES = 1 << 15
NORMALISED_WITHIN = 0.25  # nats. bfloat16 log-probabilities come within 0.05; logits miss by ln V
SAMPLED_ROWS = 8

_nll_loss = LOSS_FUNCTIONS.nll_loss_nd  # taken before any step replaces it


@dataclass
class Loss:
    """The arguments of `cross_entropy`, `nll_loss` or `linear_cross_entropy`."""

    given: Tensor
    targets: Tensor
    ignore_index: int
    reduction: str
    class_weights: Tensor | None
    smoothing: float
    takes_log_probs: bool
    head: Tensor | None
    bias: Tensor | None

    @classmethod
    def of(cls, name: str, args: Any, kwargs: dict[str, Any]) -> Loss | None:
        """None for a call that does not score token ids."""
        named = {PARAMETERS[name][i]: value for i, value in enumerate(args)}
        named.update(kwargs)
        head = named.get("linear_weight")
        if named["target"].is_floating_point() or (head is not None and head.ndim != 2):
            return None
        reduction, ignore_index = named.get("reduction", "mean"), named.get("ignore_index")
        if named.get("reduce") is not None or named.get("size_average") is not None:
            summed = "sum" if named.get("size_average") is False else "mean"
            reduction = "none" if named.get("reduce") is False else summed
        return cls(
            named["input"],
            named["target"],
            IGNORE_INDEX if ignore_index is None else ignore_index,
            REDUCTIONS[reduction] if isinstance(reduction, int) else reduction,
            named.get("weight"),
            named.get("label_smoothing", 0.0),
            name.startswith("nll_loss"),
            head,
            named.get("linear_bias"),
        )

    @property
    def logits(self) -> Logits:
        return Logits(classes_last(self.given), self.head, self.bias)

    @property
    def is_plain(self) -> bool:
        return self.class_weights is None and self.smoothing == 0.0

    def _is_too_wide(self) -> bool:
        return self.given.is_cpu and self.logits.classes > MAX_EXACT_CPU_CLASSES

    def can_run_in_halves(self) -> bool:
        """Whether `run_in_halves` gives torch's own result, bit for bit, and an exact NLL."""
        if self.takes_log_probs or self.head is not None or self.class_weights is not None:
            return False
        if self.given.ndim < 2 or is_sharded(self.given) or self._is_too_wide():
            return False
        # Autocast on the CPU upcasts the logits itself. Elsewhere they stay in half precision.
        upcast = self.given.is_cpu and torch.is_autocast_enabled("cpu")
        return self.given.dtype in FULL_PRECISION or upcast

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
        if torch.compiler.is_compiling():
            options = (None, None, self.ignore_index, None, reduction)
            return F.nll_loss(log_probs, self.targets, *options)
        number = REDUCTIONS.index(reduction)
        return _nll_loss(log_probs, self.targets, None, number, self.ignore_index)

    def read(self, result: Tensor, log_probs: Tensor | None, training: bool, rows: bool) -> Call:
        """Take the NLL from a finished call, as cheaply as can be exact.

        `rows` asks for each token's own NLL, even at the cost of applying a head again.
        """
        logits, targets = self.logits, flat_targets(self.targets, self.ignore_index)
        call = Call(targets, targets, "none", logits.classes, head=self.head)
        eager = not torch.compiler.is_compiling() and not is_sharded(self.given)
        if eager and training and not self.takes_log_probs and self.head is None:
            log_probs = saved_log_probs(result)
        if self.takes_log_probs and not is_sharded(self.given):
            call.nats = _from_log_probs(call, logits.values, tag_of(self.given))
        elif log_probs is not None and log_probs.dtype in FULL_PRECISION:
            call.nats = self._picked(log_probs.detach())
        elif self._result_will_do(training, rows):
            call.nats = full_tensor(result.detach()).clone()  # users scale their loss in place
            call.reduction = self.reduction
        else:
            call.nats = logits.nats(targets)
        if call.nats.ndim > 1 or (call.reduction == "none" and call.nats.ndim == 0):
            call.nats = call.nats.flatten()
        if self.class_weights is not None:
            dropped = self.class_weights[targets.clamp(min=0)] == 0
            call.targets = targets.masked_fill(dropped, IGNORE_INDEX)
        return call

    def _result_will_do(self, training: bool, rows: bool) -> bool:
        if not self.is_plain or (rows and self.reduction != "none"):
            return False
        if self.head is not None:  # applying the head again would add a third to the step
            return True
        exact = self.given.dtype in FULL_PRECISION and (training or not self._is_too_wide())
        return exact and (training or self.reduction == "none")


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
