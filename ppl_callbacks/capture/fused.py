"""Recognising an `autograd.Function` that computes the NLL, by computing the NLL ourselves.

Until a batch has proved how its result relates to the NLL, the figure is the one that we computed.
From then on the Function's own result is used, at no cost.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ppl_callbacks.capture import arguments
from ppl_callbacks.capture.logits import Logits, Squash, flat_targets
from ppl_callbacks.capture.notes import Call, is_ids
from ppl_callbacks.capture.refusals import Refusal
from ppl_callbacks.totals import IGNORE_INDEX

FLOAT32_ERROR = 1e-5  # of the loss: what a float32 softmax over a large vocabulary can lose
MAX_PROVED_ERROR = 1e-3  # nats. The usual z-loss adds ten times as much
# A result is proved only if label smoothing by twice this share would have shown.
SMOOTHING_SHOWS, SMOOTHING_SHOWS_IN_HALF = 0.005, 0.03
MAX_OPTIONS = 3  # numbers among the arguments that are tried as a cap, a scale or a z-loss


@dataclass(frozen=True)
class Reading:
    """Which arguments are what. Each is an index into `arguments.flattened`."""

    targets: int
    values: int
    weight: int | None = None
    bias: int | None = None
    shape: int | None = None  # the rows of flat targets, for a Function that shifts inside
    ignore_index: int = IGNORE_INDEX
    shift: bool = False
    squash: Squash | None = None

    def logits(self, given: list[Any]) -> Logits:
        values, weight = given[self.values], None if self.weight is None else given[self.weight]
        if weight is not None and weight.shape[1] != values.shape[-1]:
            weight = weight.T
        return Logits(values, weight, None if self.bias is None else given[self.bias], self.squash)

    def fits(self, given: list[Any], could_be_head: Callable[[int], bool]) -> bool:
        """Whether it is among `readings`, for arguments of the kinds that it was made for."""
        targets, values = given[self.targets], given[self.values]
        if not (isinstance(targets, Tensor) and isinstance(values, Tensor) and is_ids(targets)):
            return False
        ignored = self.ignore_index
        if ignored != IGNORE_INDEX and ignored not in [x for x in given if type(x) is int]:
            return False
        cells = targets.numel()
        return 0 < cells == values.shape[:-1].numel() and could_be_head(self.logits(given).classes)

    def flat_targets(self, given: list[Any]) -> Tensor:
        """One target for each prediction."""
        targets = given[self.targets]
        if self.shift:
            rows = targets if self.shape is None else targets.view(given[self.shape])
            targets = F.pad(rows[..., 1:], (0, 1), value=self.ignore_index)
        return flat_targets(targets, self.ignore_index)


@dataclass(frozen=True)
class Proof:
    """How a Function's results give the NLL."""

    reading: Reading
    output: int
    reduction: str
    sign: int = 1
    divisor: int | None = None  # the argument by which a sum was divided
    lag: int = 0  # 1 if a shifted per-token result stands at its target's place
    z_loss: bool = False
    z_output: int | None = None  # where the z-loss is returned apart
    settled: bool = False
    met_ignored: bool = False  # else a mean could be over all positions, for all we know
    scalars: tuple[tuple[int, float], ...] = ()  # options given as tensors: each place and value
    unmet_ids: frozenset[int] = frozenset()  # arguments that may be ignored, once a target is one

    @property
    def form(self) -> Hashable:
        return self.reading, self.output, self.reduction, self.sign, self.divisor, self.lag

    @property
    def may_lapse(self) -> bool:
        """Whether a later batch can show, on the device, that it no longer holds."""
        return bool(self.scalars or self.unmet_ids) or not self.met_ignored


def readings(given: list[Any], could_be_head: Callable[[int], bool]) -> list[Reading]:
    """The ways in which the arguments' shapes would fit a loss on tokens."""
    tensors = [(i, x) for i, x in enumerate(given) if isinstance(x, Tensor) and x.ndim]
    ids = [(i, x) for i, x in tensors if is_ids(x) and x.numel()]
    floats = [(i, x) for i, x in tensors if x.is_floating_point()] if ids else []
    found = []
    for (t, targets), (v, values) in product(ids, floats):
        if values.ndim < 2 or values.shape[:-1].numel() != targets.numel():
            continue
        width = values.shape[-1]
        for w, weight in floats:
            if w != v and weight.ndim == 2 and width in weight.shape:
                classes = weight.numel() // width
                biases = [b for b, bias in floats if bias.shape == (classes,)]
                if could_be_head(classes):
                    found += [Reading(t, v, w, bias) for bias in (*biases[:1], None)]
        if could_be_head(width):
            found.append(Reading(t, v))
    return found


@dataclass
class Reference:
    """Our own NLL under one reading, with what tells it from its look-alikes. All are flat."""

    reading: Reading
    targets: Tensor
    nats: Tensor
    log_sum: Tensor
    uniform_nats: Tensor  # the cost of a random class, towards which smoothing pulls
    noise: float  # how far rounding in the head's product can move one token's NLL


def references(names: list[str], given: list[Any], shapes: list[Reading]) -> list[Reference]:
    """Compute the NLL under every reading. It must come first: some kernels overwrite logits."""
    found = []
    for shape in shapes:
        logits = shape.logits(given)
        ways = [(way, way.flat_targets(given)) for way in _target_readings(names, shape, given)]
        ways = [(way, ids) for way, ids in ways if _in_range(ids, logits.classes)]
        squashes = _squashes(given) if ways else []
        columns: dict[Squash, list[Tensor]] = {squash: [] for squash in squashes}
        done, epsilon = 0, 0.0
        for block in logits.blocks() if ways else ():
            asked = torch.stack([ids[done : done + len(block)] for _, ids in ways], 1).clamp(min=0)
            tf32 = 1e-3 * block.is_cuda
            done, epsilon = done + len(block), max(torch.finfo(block.dtype).eps, tf32)
            for squash in squashes:
                z = squash(block).to(torch.promote_types(block.dtype, torch.float32))
                facts = torch.stack([z.logsumexp(1), z.mean(1)], 1)
                columns[squash].append(torch.cat([facts, z.gather(1, asked)], 1))
        for squash, parts in columns.items():
            log_sum, mean, *picked = torch.cat(parts).cpu().double().T
            for (way, ids), z in zip(ways, picked, strict=True):
                reading = replace(way, squash=None if squash == Squash() else squash)
                noise = 4 * epsilon * float(z.square().mean().sqrt())
                found.append(Reference(reading, ids, log_sum - z, log_sum, log_sum - mean, noise))
    return found


def _in_range(ids: Tensor, classes: int) -> bool:
    return bool(((ids == IGNORE_INDEX) | ((ids >= 0) & (ids < classes))).all())


def _target_readings(names: list[str], shape: Reading, given: list[Any]) -> Iterator[Reading]:
    targets = given[shape.targets]
    # Flags and sizes are integers too, so an unnamed one is tried only if it is among the targets.
    present = {x for x in given if type(x) is int and bool((targets == x).any())}
    ignored = arguments.named_ignore_ids(names, given) or sorted(present)[:MAX_OPTIONS]
    sizes = [
        i for i, x in enumerate(given) if isinstance(x, torch.Size) and x.numel() == targets.numel()
    ]
    for ignore_index in dict.fromkeys([*ignored, shape.ignore_index]):
        yield replace(shape, ignore_index=ignore_index)
        yield replace(shape, ignore_index=ignore_index, shift=True, shape=next(iter(sizes), None))


def _options(given: list[Any]) -> list[float]:
    numbers = (x for x in given if isinstance(x, float) and 0 < x < math.inf and x != 1)
    return list(dict.fromkeys(numbers))[:MAX_OPTIONS]


def _squashes(given: list[Any]) -> list[Squash]:
    """Those that use the most options come first, so that they win a tie."""
    scales = [x for x in _options(given) if 0.01 < x < 100]
    caps = [x for x in (*_options(given), *given) if type(x) in (int, float) and 1 < x <= 100]
    every = product([*scales, 1.0], [*dict.fromkeys(caps[:MAX_OPTIONS]), None], [*scales, 1.0])
    return [
        Squash(scale, cap, temperature)
        for scale, cap, temperature in every
        if scale != cap != temperature and (scale != temperature or scale == 1)
    ]


def prove(
    names: list[str],
    given: list[Any],
    results: list[Any],
    candidates: list[Reference],
    known: Proof | None,
) -> tuple[Proof, Reference] | None:
    """The reading that the results match best, if they match any.

    What is `known` of the same call in the other stage settles what this batch cannot show.
    """
    outputs = {
        i: x.detach().cpu()
        for i, x in enumerate(results)
        if isinstance(x, Tensor) and x.is_floating_point()
    }
    matches = [
        (error, proof, reference)
        for reference in candidates
        for error, proof in _matches(given, outputs, reference)
    ]
    if not matches:
        return None
    least = min(error for error, _, _ in matches)
    best = [(proof, x) for error, proof, x in matches if error <= 2 * least + FLOAT32_ERROR / 10]
    alike = [pair for pair in best if known and pair[0].form == known.form]
    proof, reference = (alike or best)[0]
    scalars = arguments.tensor_options(given, proof.divisor)
    unmet_ids = _unmet_ids(proof, names, given, reference.targets)
    if known and alike:
        proof = replace(proof, met_ignored=proof.met_ignored or known.met_ignored)
        unmet_ids &= known.unmet_ids
    return replace(proof, scalars=scalars, unmet_ids=unmet_ids), reference


def _unmet_ids(proof: Proof, names: list[str], given: list[Any], targets: Tensor) -> frozenset[int]:
    if proof.reading.ignore_index != IGNORE_INDEX:
        return frozenset()
    classes, ids = proof.reading.logits(given).classes, arguments.possible_ignore_ids(names, given)
    in_range = (x for i, x in ids.items() if i != proof.divisor and 0 <= x < classes)
    return frozenset(x for x in in_range if not (targets == x).any())


def _matches(
    given: list[Any], outputs: dict[int, Tensor], reference: Reference
) -> Iterator[tuple[float, Proof]]:
    scored = reference.targets.cpu() >= 0
    if not (tokens := int(scored.sum())):
        return
    nats, squares = reference.nats[scored], reference.log_sum[scored].square()
    gap = abs(float((reference.uniform_nats[scored] - nats).mean()))
    size = float(nats.mean())
    for index, output in outputs.items():
        rounding = torch.finfo(output.dtype).eps * size / 2
        allowed = FLOAT32_ERROR * max(1.0, size) + 2 * rounding + reference.noise / tokens**0.5
        in_half = output.dtype.itemsize < 4
        shows = gap * (SMOOTHING_SHOWS_IN_HALF if in_half else SMOOTHING_SHOWS)
        for form in _forms(given, reference.reading, index, output, tokens):
            seen = _as_nats(form, given, output.double())
            if seen.ndim and reference.reading.ignore_index >= 0 and seen[~scored].any():
                continue  # that id is not ignored after all
            seen = seen[scored] if seen.ndim else seen / (tokens if form.reduction == "sum" else 1)
            for z_weight in (0.0, *(x for x in _options(given) if x <= 0.1)):
                extra = seen - nats - z_weight * squares
                error = abs(float(extra.mean()))
                spread = float(extra.abs().max()) if seen.ndim else 0.0
                if not (error <= allowed and spread <= 20 * allowed + 4 * reference.noise):
                    continue
                settled = error <= MAX_PROVED_ERROR + rounding and error + rounding < shows
                met_ignored = form.reduction != "mean" or tokens < len(scored)
                proof = replace(form, settled=settled, met_ignored=met_ignored)
                if z_weight:
                    apart = _z_output(form, given, outputs, z_weight * squares, scored, allowed)
                    proof = replace(proof, z_loss=True, z_output=apart)
                yield error + spread / 100, proof


def _forms(
    given: list[Any], reading: Reading, index: int, output: Tensor, tokens: int
) -> Iterator[Proof]:
    """The ways in which an output of this shape could hold the NLL."""
    cells = given[reading.targets].numel()
    for sign in (1, -1):
        if output.ndim == 0:
            for i, x in enumerate(given):
                is_count = type(x) is int or (isinstance(x, Tensor) and x.ndim == 0)
                # A count that equals the tokens by chance would be a wrong divisor later.
                if is_count and float(x) >= 1 and (isinstance(x, Tensor) or x != cells):
                    yield Proof(reading, index, "sum", sign, divisor=i)
            if tokens > 1:
                yield Proof(reading, index, "mean", sign)
                yield Proof(reading, index, "sum", sign)
        elif output.numel() == cells:
            for lag in range(1 + reading.shift):
                yield Proof(reading, index, "none", sign, lag=lag)
        elif reading.shift and output.numel() + output.shape[:-1].numel() == cells:
            yield Proof(reading, index, "none", sign)


def _z_output(
    form: Proof,
    given: list[Any],
    outputs: dict[int, Tensor],
    z_loss: Tensor,
    scored: Tensor,
    allowed: float,
) -> int | None:
    for index, output in outputs.items():
        if index != form.output and output.shape == outputs[form.output].shape:
            seen = _as_nats(form, given, output.double())
            seen = seen[scored].mean() if seen.ndim else seen
            seen = seen / len(z_loss) if form.reduction == "sum" else seen
            if abs(float(seen - z_loss.mean())) <= allowed:
                return index
    return None


def _is_short(proof: Proof, given: list[Any], output: Tensor) -> bool:
    """Whether a per-token result lacks the last place of each row, which has no target."""
    return output.ndim > 0 and output.numel() < given[proof.reading.targets].numel()


def _as_nats(proof: Proof, given: list[Any], output: Tensor) -> Tensor:
    """An output as a mean, a sum, or one value for each prediction."""
    nats = output.clone() if proof.sign > 0 else -output
    if proof.divisor is not None:
        divisor = given[proof.divisor]
        return nats * (divisor.to(nats.device) if isinstance(divisor, Tensor) else divisor)
    if _is_short(proof, given, output):
        nats = F.pad(nats, (0, 1))
    nats = nats.flatten() if nats.ndim else nats
    return nats.roll(-1) if proof.lag else nats


def is_free(proof: Proof, rows: bool) -> bool:
    """Whether the Function's results are enough. `rows` asks for each token's own NLL."""
    hides_z_loss = proof.z_loss and proof.z_output is None
    return not hides_z_loss and not (rows and proof.reduction != "none")


def read(
    proof: Proof, given: list[Any], results: list[Any], targets: Tensor, nats: Tensor | None
) -> Call:
    """The call for a proved Function, from its results unless we have computed the `nats`."""
    output, reduction = results[proof.output].detach(), "none"
    logits = proof.reading.logits(given)
    call = Call(targets, targets, "none", logits.classes, sign=proof.sign, lag=proof.lag)
    if nats is None:
        values = output.float() if output.dtype.itemsize < 4 else output
        if proof.z_output is not None:
            values = values - results[proof.z_output].detach()
        nats, reduction = _as_nats(proof, given, values), proof.reduction
        call.must_score_all = not proof.met_ignored
    if proof.scalars or proof.unmet_ids:
        changed = [(given[i] != value).any().to(targets.device) for i, value in proof.scalars]
        changed += [(targets == unmet).any() for unmet in proof.unmet_ids]
        call.refusal, call.only_if = Refusal.CHANGED, torch.stack(changed).any()
    if _is_short(proof, given, output):
        rows = (*output.shape[:-1], -1)
        call.targets, nats = (x.view(rows)[..., :-1].flatten() for x in (targets, nats))
    call.nats, call.reduction = nats, reduction
    call.head = None if proof.reading.weight is None else given[proof.reading.weight]
    return call
