"""Whether the weights move, and whether the ranks' copies stay equal, by checksums."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from ppl_callbacks.distributed import has_fsdp
from ppl_callbacks.tensors import is_sharded, own_shard

STUCK_STEPS = 50
# Each look reads the trained weights once. While all is well the looks thin out.
MIN_STEPS_APART, MAX_STEPS_APART = 25, 200
# Under stochastic rounding a weight moves only now and then. A tensor counts as stuck if this many
# of its weights should have moved even so, and the stuck tensors together this many.
EXPECTED_MOVES, EXPECTED_MOVES_IN_ALL = 5, 20
ADAM_UPDATE = 0.2  # of the learning rate: the usual size of a normalised update
MOMENTS = {"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", "square_avg", "sum"}
INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True)
class Weight:
    """One tensor on one rank, at one look."""

    checksum: int
    trained: bool = False  # whether an optimizer holds it
    copy_of: Any = None  # equal on ranks that should hold the same values; None if none should
    half: str = ""  # the dtype, where a plain update can be rounded away
    moves_per_step: float = 0.0  # that unbiased rounding would give
    overflows: bool = False  # whether its latest gradient was not finite


@dataclass(frozen=True)
class Snapshot:
    rank: int
    updates: int
    rate: float  # the largest learning rate
    weights: dict[str, Weight]


@dataclass(frozen=True)
class Stuck:
    names: list[str]
    of: int
    steps: int
    rate: float
    half: str
    overflows: bool


@dataclass(frozen=True)
class Diverged:
    names: list[str]
    of: int
    ranks: tuple[int, int]
    from_the_start: bool


def checksums(tensors: Sequence[Tensor]) -> list[int]:
    """The sum of each tensor's bits as integers, which any change to a weight is likely to move."""
    sums = []
    for tensor in tensors:
        flat = own_shard(tensor).reshape(-1)
        whole_words = not (flat.nbytes % 8 or flat.storage_offset() * flat.itemsize % 8)
        kind = torch.int64 if whole_words else INTEGERS[min(flat.itemsize, 8)]
        sums.append(flat.view(kind).sum(dtype=kind).long())
    return torch.stack([x.to(sums[0].device) for x in sums]).tolist() if sums else []


class WeightReader:
    """This rank's side: it reads the model and the optimizers."""

    def __init__(self, model: nn.Module, optimizers: Sequence[Any], rank: int) -> None:
        self._model, self._optimizers, self._rank = model, optimizers, rank
        self._gathers = has_fsdp(model)
        self._norms: dict[int, Tensor] = {}
        self.wants_gradients = True

    def _held(self) -> Iterator[tuple[Tensor, dict[str, Any], Any]]:
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                yield from ((p, group, optimizer) for p in group["params"] if p.requires_grad)

    def note_gradients(self, of_all: bool) -> None:
        """Once between looks: which tensors get a gradient. The norms stay on the device."""
        with_gradient = [
            p for p, _, _ in self._held() if p.grad is not None and not p.grad.is_sparse
        ]
        self.wants_gradients = not with_gradient
        if watched := [p for p in with_gradient if of_all or p.itemsize < 4]:
            gradients = [own_shard(p.grad) for p in watched if p.grad is not None]
            norms = [
                torch.linalg.vector_norm(x, dtype=torch.promote_types(x.dtype, torch.float32))
                for x in gradients
            ]
            self._norms = dict(zip(map(id, watched), norms, strict=True))

    def read(self, updates: int, suspects: set[str]) -> Snapshot:
        held = {id(p): (p, group, optimizer) for p, group, optimizer in self._held()}
        named: dict[str, Tensor] = {
            name: p for name, p in self._model.named_parameters() if p.requires_grad
        }
        own = set(map(id, named.values()))
        others = [p for key, (p, _, _) in held.items() if key not in own]
        named |= {f"the optimizer's tensor {i}": p for i, p in enumerate(others)}
        norms = dict(zip(self._norms, [float(x) for x in self._norms.values()], strict=True))
        self._norms, self.wants_gradients, weights = {}, True, {}
        for (name, p), checksum in zip(named.items(), checksums([*named.values()]), strict=True):
            norm = norms.get(id(p), 0.0)
            weight = Weight(checksum, id(p) in held, self._copy_of(p) if id(p) in own else None)
            if not math.isfinite(norm):
                weight = replace(weight, overflows=True)
            elif norm and p.itemsize < 4 and (name in suspects or p.ndim < 2):
                weight = replace(weight, **_rounding(*held[id(p)], norm))
            weights[name] = weight
        rate = max((float(group.get("lr") or 0) for _, group, _ in held.values()), default=0.0)
        return Snapshot(self._rank, updates, rate, weights)

    def _copy_of(self, parameter: Any) -> Any:
        if is_sharded(parameter):
            place = zip(
                parameter.placements, parameter.device_mesh.get_coordinate() or (), strict=False
            )
            own = tuple(index for placement, index in place if not placement.is_replicate())
            return parameter.shape, own
        averaged_now_and_then = any(hasattr(x, "averager") for x in self._optimizers)
        return None if self._gathers or averaged_now_and_then else (parameter.shape, ())


def _rounding(
    parameter: Tensor, group: dict[str, Any], optimizer: Any, norm: float
) -> dict[str, Any]:
    """How often a half-precision tensor should move, if its optimizer drops what is rounded."""
    state, values = optimizer.state.get(parameter, {}), own_shard(parameter)
    extras = [x for key, x in state.items() if key not in MOMENTS and isinstance(x, Tensor)]
    if any(x.shape == parameter.shape for x in extras) or not values.numel():
        return {}  # Kahan's compensation, or a master copy
    rate, size = float(group.get("lr") or 0), float(values.float().abs().mean())
    update = ADAM_UPDATE if "exp_avg_sq" in state else norm / values.numel() ** 0.5
    spacing = torch.finfo(values.dtype).eps * max(size, torch.finfo(values.dtype).tiny)
    name = "bf16" if values.dtype == torch.bfloat16 else "fp16"
    return {"half": name, "moves_per_step": values.numel() * min(1.0, rate * update / spacing)}


class WeightWatch:
    """The side that all ranks share: it compares their snapshots."""

    def __init__(self) -> None:
        self._last: list[Snapshot] = []
        self._since: dict[str, int] = {}  # the update after which each tensor has not changed
        self._apart = MIN_STEPS_APART
        self._unequal: set[str] = set()
        self._unequal_at_first: set[str] | None = None
        self.suspects: set[str] = set()
        self.nothing_moves = False

    def is_due(self, updates: int, ending: bool) -> bool:
        since = updates - self._last[0].updates if self._last else 0
        return since >= (MIN_STEPS_APART // 2 if ending and self.suspects else self._apart)

    def see(self, ranks: list[Snapshot]) -> tuple[Stuck | None, Diverged | None]:
        now, before = ranks[0], self._last
        rising = not before or now.rate > before[0].rate
        trained = [name for name, weight in now.weights.items() if weight.trained]

        def sums(snapshots: list[Snapshot], name: str) -> list[int | None]:
            return [x.checksum if (x := one.weights.get(name)) else None for one in snapshots]

        self.suspects = {name for name in trained if sums(before, name) == sums(ranks, name)}
        self._since = {
            name: self._since[name] if name in self.suspects and not rising else now.updates
            for name in trained
            if name in self._since or name not in self.suspects
        }
        self._last = ranks
        stuck, diverged = self._stuck(ranks, trained), self._diverged(ranks)
        self.nothing_moves = len(self.suspects) == len(trained)
        in_doubt = self._unequal or self.nothing_moves
        is_early = not before or now.updates < 2 * STUCK_STEPS
        longer = min(2 * self._apart, MAX_STEPS_APART)
        self._apart = MIN_STEPS_APART if in_doubt or is_early else longer
        return stuck, diverged

    def _stuck(self, ranks: list[Snapshot], trained: list[str]) -> Stuck | None:
        now = ranks[0]
        steps = {name: now.updates - since for name, since in self._since.items()}
        names = [name for name in trained if steps.get(name, 0) >= STUCK_STEPS]
        overflows = any(weight.overflows for one in ranks for weight in one.weights.values())
        moves = {
            name: steps[name]
            * sum(one.weights[name].moves_per_step for one in self._owners(ranks, name))
            for name in names
        }
        rounded = [name for name in names if moves[name] >= EXPECTED_MOVES]
        half = now.weights[rounded[0]].half if rounded else ""
        if not names or len(names) < len(trained):
            names = rounded if sum(moves[name] for name in rounded) >= EXPECTED_MOVES_IN_ALL else []
        if not names:
            return None
        return Stuck(
            names, len(trained), min(steps[name] for name in names), now.rate, half, overflows
        )

    def _owners(self, ranks: list[Snapshot], name: str) -> list[Snapshot]:
        """One rank for each shard of a tensor."""
        holders = [one for one in ranks if name in one.weights]
        return list({one.weights[name].copy_of or one.rank: one for one in holders}.values())

    def _diverged(self, ranks: list[Snapshot]) -> Diverged | None:
        unequal: dict[str, tuple[int, int]] = {}
        compared = set()
        if any(one.weights.keys() != ranks[0].weights.keys() for one in ranks):
            return None  # the ranks hold different parts of the model
        for name in ranks[0].weights if len(ranks) > 1 else ():
            first: dict[Any, Snapshot] = {}
            for one in ranks:
                weight = one.weights[name]
                other = first.setdefault(weight.copy_of, one)
                if weight.copy_of is not None and other is not one:
                    compared.add(name)
                    if other.weights[name].checksum != weight.checksum:
                        unequal.setdefault(name, (other.rank, one.rank))
        if self._unequal_at_first is None:
            self._unequal_at_first = set(unequal)
        # If the embedding was equal at the start, what differed then is each rank's own: experts.
        matrices = {name for name in compared if len(ranks[0].weights[name].copy_of[0]) > 1}
        at_first = self._unequal_at_first
        if next((name for name in ranks[0].weights if name in matrices), None) not in at_first:
            owners = {name.rpartition(".")[0] for name in at_first}
            unequal = {k: x for k, x in unequal.items() if k.rpartition(".")[0] not in owners}
        lasting, self._unequal = [name for name in unequal if name in self._unequal], set(unequal)
        if not lasting:
            return None
        return Diverged(lasting, len(compared), unequal[lasting[0]], lasting[0] in at_first)
