"""Running the user's modules again, and leaving no trace of it."""

from __future__ import annotations

import operator
import random
import sys
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from ppl_callbacks.tensors import own_shard

# Their objects hold the whole run, or a distributed wrapper's own state. We leave those alone.
FRAMEWORKS = (
    "torch.", "pytorch_lightning.", "lightning.", "lightning_fabric.", "accelerate.", "deepspeed.",
    "logging", "threading", "wandb.", "datasets.", "ppl_callbacks.",
)  # fmt: skip
UNCHANGING = (type(None), str, int, float, type, ModuleType)
MAX_ITEMS = 100_000  # in one container. A larger one is a data set or a vocabulary, not state


class Snapshot:
    """All that can be reached from some roots but the parameters. It can be put back many times.

    That is attributes, containers, buffers and other tensors, generators, and closures' variables.
    """

    def __init__(self, *roots: Any) -> None:
        self._empty: list[Any] = []  # most are: each module has a dozen tables of hooks
        self._restores = list(_snapshots(roots, self._empty))

    def put_back(self) -> None:
        for restore in reversed(self._restores):
            restore()
        for container in filter(None, self._empty):
            container.clear()


@contextmanager
def untouched(device: torch.device, *snapshots: Snapshot) -> Iterator[None]:
    """Put back the random state and the snapshots, and let no warning out."""
    with ExitStack() as undo:
        on_device = device.type != "cpu"
        undo.enter_context(torch.random.fork_rng([device] * on_device, device_type=device.type))
        undo.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            undo.callback(numpy.random.set_state, numpy.random.get_state())
        undo.enter_context(warnings.catch_warnings(action="ignore"))
        for snapshot in snapshots:
            undo.callback(snapshot.put_back)
        yield


def _snapshots(roots: Any, empty: list[Any]) -> Iterator[Callable[[], Any]]:
    seen, stack = set(), list(roots)
    while stack:
        value = stack.pop()
        if isinstance(value, UNCHANGING) or id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, Tensor):
            if not isinstance(value, nn.Parameter) and value.grad_fn is None and _has_memory(value):
                # Through `.data`, so that a graph which saved this tensor does not see a change.
                memory = own_shard(value).data
                yield partial(_put_back, memory, memory.clone())
        elif isinstance(value, dict | list | deque | set | tuple):
            if not value:
                empty += [value] * (not isinstance(value, tuple))
            elif len(value) <= MAX_ITEMS:
                items = dict(value) if isinstance(value, dict) else list(value)
                stack += items.values() if isinstance(items, dict) else items
                if not isinstance(value, tuple):
                    yield partial(_refill, value, items)
        elif isinstance(value, torch.Generator):
            yield partial(value.set_state, value.get_state())
        elif isinstance(value, random.Random):
            yield partial(value.setstate, value.getstate())
        elif type(value).__module__.startswith("numpy"):
            yield from _numpy_snapshots(value)
        elif isinstance(value, FunctionType):
            for cell in value.__closure__ or () if not _is_framework(value) else ():
                if _is_filled(cell):
                    stack.append(cell.cell_contents)
                    yield partial(setattr, cell, "cell_contents", cell.cell_contents)
        elif isinstance(value, MethodType | partial):
            stack += [value.__self__] if isinstance(value, MethodType) else [value.func, value.args]
        elif isinstance(value, nn.Module) or not _is_framework(type(value)):
            stack.append(getattr(value, "__dict__", None))


def _numpy_snapshots(value: Any) -> Iterator[Callable[[], Any]]:
    if hasattr(value, "bit_generator"):
        yield partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    elif hasattr(value, "get_state"):
        yield partial(value.set_state, value.get_state())
    elif type(value).__name__ == "ndarray" and value.flags.writeable and value.size <= MAX_ITEMS:
        yield partial(value.__setitem__, ..., value.copy())


def _is_framework(thing: Any) -> bool:
    return f"{thing.__module__}.".startswith(FRAMEWORKS)


def _is_filled(cell: Any) -> bool:
    try:
        return cell.cell_contents is not cell
    except ValueError:
        return False


def _has_memory(tensor: Tensor) -> bool:
    tensor = own_shard(tensor)
    is_dense = tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_meta
    return is_dense and tensor.untyped_storage().nbytes() > 0 and not tensor.is_inference()


def _put_back(memory: Tensor, values: Tensor) -> None:
    if _has_memory(memory) and not torch.equal(memory, values):
        memory.copy_(values)


def _refill(container: Any, items: Any) -> None:
    pairs = isinstance(container, dict)
    now = [*container.keys(), *container.values()] if pairs else list(container)
    then = [*items.keys(), *items.values()] if pairs else items
    if len(now) != len(then) or any(map(operator.is_not, now, then)):
        container.clear()
        if pairs:
            for key, item in items.items():
                container[key] = item
        else:
            container.update(items) if isinstance(container, set) else container.extend(items)
