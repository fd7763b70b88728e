"""A close look at one whole step, from which later steps and the first-batch check work."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from ppl_callbacks import upstream
from ppl_callbacks.capture.calls import LINEAR_CROSS_ENTROPY, Call, Loss
from ppl_callbacks.step_zero.evidence.first_batch import StrayIds
from ppl_callbacks.step_zero.evidence.split import Profile, profile
from ppl_callbacks.tensors import full_tensor, is_sharded

LOOKUPS = (F.embedding, Tensor.__getitem__, torch.index_select, Tensor.index_select, F.one_hot)
PROJECTIONS = (F.linear, torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.mm, Tensor.mm)
SPLICES = (torch.cat, torch.concat, F.pad, torch.roll, Tensor.roll)


@dataclass
class Port:
    """A place in the autograd graph, kept without the memory of the tensor that was there."""

    edge: GradientEdge
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def at(cls, tensor: Tensor) -> Port | None:
        if not (tensor.requires_grad and torch.is_grad_enabled()):
            return None
        return cls(get_gradient_edge(tensor), tensor.shape, tensor.dtype, tensor.device)


@dataclass
class Lookup:
    """Ids that were turned into vectors, by a table of `size` rows."""

    ids: Tensor
    size: int
    port: Port | None = None


@dataclass
class Detail:
    """What step zero keeps of a loss call."""

    profile: Profile
    port: Port | None
    class_axis: int  # of `port`
    head: Port | None  # the hidden states that went into the head
    gathered: Tensor | None  # the mask by which the targets were picked, if they were
    own_loss: float | None  # the user's criterion, summed over tokens


@dataclass
class NetworkCall:
    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    default_dtype: torch.dtype
    autocast: torch.dtype | None


def lookup_of(func: Callable, args: tuple[Any, ...]) -> Lookup | None:
    """For one of `LOOKUPS`: its ids, unless it is some other use of indexing."""
    if func is F.one_hot:
        return Lookup(args[0], args[1] if len(args) > 1 else 0) if args else None
    if len(args) < 2:
        return None
    if func is F.embedding:
        return Lookup(args[0], args[1].shape[0])
    if not isinstance(args[0], nn.Parameter) or args[0].ndim != 2:
        return None
    by_rows = len(args) == 2 or (isinstance(args[1], int) and args[1] == 0)
    ids = args[-1]
    if by_rows and isinstance(ids, Tensor) and ids.dtype in (torch.int64, torch.int32):
        return Lookup(ids, args[0].shape[0])
    return None


def is_splice(func: Callable, result: Any) -> bool:
    """Whether this op could be a model shifting its own embedded inputs."""
    return func in SPLICES and result.ndim == 3 and result.is_floating_point()


@dataclass
class Survey:
    """Sees every eager op of a step. It may sync the host.

    With `deep` it keeps what step zero needs. `on_stray` is told of ids out of range before the
    device meets them; if it says so they are clamped, so that all ranks get to a verdict.
    """

    root: nn.Module
    deep: bool = False
    on_stray: Callable[[StrayIds], bool] | None = None
    detach_lookups: bool = False

    lookups: list[Lookup] = field(default_factory=list)
    first_leaf: nn.Module | None = None
    last_leaves: list[nn.Module] = field(default_factory=list)  # to run before the first loss
    nodes: dict[int, Any] = field(default_factory=dict)  # the `grad_fn` of each event, by `id`
    trained_nodes: set[Any] = field(default_factory=set)  # behind the step's backward passes
    details: dict[int, Detail] = field(default_factory=dict)
    unnormalised: set[int] = field(default_factory=set)  # `nll_loss` calls on something else
    heads: dict[int, Tensor | Port | None] = field(default_factory=dict)  # by output width
    last_states: Tensor | None = None  # with `detach_lookups`: the last vectors, one for each id
    network: NetworkCall | None = None
    spliced: bool = False
    communicates: bool = False
    reusable: bool = True  # whether the graph may be walked backward more than once
    _picks: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    _scoring: bool = False

    def __post_init__(self) -> None:
        self._leaves = {m for m in self.root.modules() if next(m.children(), None) is None}

    def before(self, func: Callable, args: tuple[Any, ...], kwargs: Any) -> tuple[Any, ...]:
        is_loss = func in (F.cross_entropy, F.nll_loss, LINEAR_CROSS_ENTROPY)
        if not self._scoring:
            running = next(upstream.running_modules(), (None,))[0]
            if running in self._leaves and running not in self.last_leaves[-1:]:
                self.first_leaf = running if self.first_leaf is None else self.first_leaf
                self.last_leaves = [*self.last_leaves[-1:], running]
            self.communicates |= "torch.distributed" in (getattr(func, "__module__", "") or "")
        if self.deep and self.reusable:
            self.reusable = upstream.saved_tensors_reusable()
        if self.on_stray is None:
            return args
        if is_loss and (loss := Loss.of(func, args, kwargs)):
            return (*args[:-1], self.in_range(loss.targets, loss.classes, loss.ignore_index))
        if func in LOOKUPS and (lookup := lookup_of(func, args)) and lookup.size > 0:
            wraps = func is Tensor.__getitem__  # plain indexing counts negative ids from the end
            ids = self.in_range(lookup.ids, lookup.size, None, -lookup.size * wraps)
            return tuple(ids if arg is lookup.ids else arg for arg in args)
        return args

    def after(self, func: Callable, args: tuple[Any, ...], result: Any) -> Any:
        if func in LOOKUPS and (lookup := lookup_of(func, args)):
            if self.detach_lookups:
                leaf = (result.float() if func is F.one_hot else result).detach().requires_grad_()
                lookup.port, result = Port.at(leaf), leaf.clone()
            elif self.deep:
                lookup.port = Port.at(result)
                for call in list(upstream.running_modules())[-1:]:
                    self.called(call)
            lookup.ids = full_tensor(lookup.ids).clone()
            self.lookups.append(lookup)
        elif func in PROJECTIONS and args and result.ndim:
            if self.deep or self.detach_lookups:
                self.heads[result.shape[-1]] = args[0] if self.detach_lookups else Port.at(args[0])
        elif func is Tensor.__getitem__ and self.deep and not result.is_floating_point():
            if isinstance(args[1], Tensor) and args[1].dtype == torch.bool and result.ndim == 1:
                self._picks.append((result, args[1]))
        else:
            self.spliced |= is_splice(func, result)
        replayed = self.detach_lookups and self.lookups and isinstance(result, Tensor)
        if replayed and result.requires_grad and result.shape[:-1] == self.lookups[0].ids.shape:
            self.last_states = result
        return result

    def called(self, call: upstream.ModuleCall) -> None:
        """Keep the first call of a network that embeds, in a form that can be made again."""
        if self.network is None or self.network.module in self._leaves:
            device = next(self.root.parameters()).device.type
            autocast = (
                torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
            )
            self.network = NetworkCall(*call, torch.get_default_dtype(), autocast)

    def scored(self, call: Call, loss: Loss | None, result: Tensor | None) -> None:
        self._scoring = True
        if result is not None:
            self.nodes[id(call)] = result.grad_fn
        if loss is not None and call.targets.numel():
            with suppress(torch.OutOfMemoryError):  # then the logits read "not checked"
                self._look_closer(call, loss, result)

    def _look_closer(self, call: Call, loss: Loss, result: Tensor | None) -> None:
        if loss.log_probs and next(loss.logit_blocks()).float().logsumexp(-1).abs().median() > 0.25:
            self.unnormalised.add(id(call))
        if self.deep:
            head = self.heads.get(loss.classes)
            own = None if result is None or result.ndim else float(full_tensor(result.detach()))
            if own is not None and loss.reduction == "mean":
                own *= int((call.targets >= 0).sum())
            self.details[id(call)] = Detail(
                profile(loss.logit_blocks(), call.targets),
                None if is_sharded(loss.given) else Port.at(loss.given),
                -1 if loss.classes_last or loss.given.ndim < 2 else 1,
                head if isinstance(head, Port) else None,
                next((mask for picked, mask in self._picks if picked is loss.targets), None),
                own,
            )

    def in_range(self, ids: Tensor, size: int, ignore_index: int | None, low: int = 0) -> Tensor:
        if self.on_stray is None or is_sharded(ids):
            return ids
        stray = (ids.long() < low) | (ids.long() >= size)
        if ignore_index is not None:
            stray &= ids != ignore_index
        if not stray.any():
            return ids
        where = "embedding" if ignore_index is None else "head"
        found = StrayIds(where, size, int(stray.sum()), ids[stray].unique()[-3:].tolist())
        return ids.masked_fill(stray, 0) if self.on_stray(found) else ids
