"""Remembering how the step called its network, so that it can be called again."""

from __future__ import annotations

import copy
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from ppl_callbacks.capture.networks import table_size
from ppl_callbacks.upstream.dynamo import may_take_notes, never_compiled_alone
from ppl_callbacks.upstream.torch import add_pre_hook, remove_pre_hook, unwatched

MAX_DEPTH = 8  # of containers and objects inside an argument


@dataclass
class NetworkCall:
    module: nn.Module
    args: Any
    kwargs: Any
    before: NetworkCall | None
    autocast: torch.dtype | None = None
    default_dtype: torch.dtype | None = None
    traced: bool = False


_START = NetworkCall(nn.Identity(), (), {}, None)


@dataclass
class Latest:
    """A compiled graph keeps running a hook that it has traced, so the hook is a plain function
    that writes here. Calls form a chain, since Dynamo would guard on a list's length.
    """

    call: NetworkCall
    device: str = "cpu"
    failure: Exception | None = None  # a bug of ours, kept until we are out of the user's call


_latest = Latest(_START)
_hooked: WeakSet[nn.Module] = WeakSet()


@never_compiled_alone
def _note_call(module: nn.Module, args: Any, kwargs: Any) -> None:
    if torch.compiler.is_compiling():
        if not may_take_notes():
            return
        args = [x.detach() if isinstance(x, Tensor) else x for x in args]
    elif module not in _hooked:  # the user copied a module while it was hooked
        remove_pre_hook(module)
        return
    elif getattr(vars(module).get("forward"), "__name__", "") == "wrapped_forward":
        return  # Lightning is passing the whole step through the module's `__call__`
    else:
        try:
            with unwatched():
                args, kwargs = copied(args), copied(kwargs)
        except Exception as error:
            _latest.failure = error
            return
    device = _latest.device
    autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    _latest.call = NetworkCall(
        module,
        args,
        kwargs,
        _latest.call,
        autocast,
        torch.get_default_dtype(),
        torch.compiler.is_compiling(),
    )


def copied(value: Any, depth: int = 0) -> Any:
    """A copy that a call may change. Large inputs, which calls do not write over, are shared."""
    if isinstance(value, Tensor):
        is_plain = type(value) is Tensor and value.layout == torch.strided
        shared = not is_plain or (value.is_floating_point() and depth < 2 and value.ndim > 3)
        if isinstance(value, nn.Parameter):
            return value
        return value.detach() if shared else value.detach().clone()
    if depth > MAX_DEPTH or isinstance(value, nn.Module | type) or callable(value):
        return value
    if type(value) in (list, tuple):
        return type(value)(copied(item, depth + 1) for item in value)
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(copied(item, depth + 1) for item in value)
    try:
        twin = copy.copy(value)
    except Exception:  # the user's own class: then it is shared, and `untouched` puts it back
        return value
    if isinstance(twin, dict):
        for key, item in value.items():
            twin[key] = copied(item, depth + 1)
    elif twin is not value and isinstance(getattr(twin, "__dict__", None), dict):
        vars(twin).update({key: copied(item, depth + 1) for key, item in vars(value).items()})
    return twin


class NetworkCalls:
    """Hooks each module that holds an embedding and more, from `open` to `close`.

    A compiled graph guards on the hooks that it has traced. So those are put back for every later
    step too, or it would compile again.
    """

    def __init__(self, model: nn.Module) -> None:
        self._depths: dict[nn.Module, int] = {}
        self._traced: set[nn.Module] = set()
        self._hooked: list[nn.Module] = []
        _latest.device = next((p.device.type for p in model.parameters()), "cpu")
        for path, module in model.named_modules():
            inner = list(module.modules())
            # Calling through these would broadcast buffers, or start threads.
            wraps = any(isinstance(x, DistributedDataParallel | DataParallel) for x in inner)
            embeds = any(table_size(x) is not None or _holds_a_bare_table(x) for x in inner)
            if (
                embeds
                and len(inner) > 1
                and not wraps
                and not isinstance(module, torch.jit.ScriptModule)
            ):
                self._depths[module] = path.count(".") + bool(path)

    def open(self, only_traced: bool) -> None:
        self.close()
        self._hooked = list(self._traced if only_traced else self._depths)
        for module in self._hooked:
            add_pre_hook(module, _note_call)
            _hooked.add(module)

    def close(self) -> None:
        if self._hooked:
            self._traced.update(call.module for call in self.all() if call.traced)
            while self._hooked:
                remove_pre_hook(self._hooked.pop())
            _latest.call, _latest.failure = _START, None

    def all(self) -> list[NetworkCall]:
        calls, call = [], _latest.call
        while call.before is not None:
            calls.append(call)
            call = call.before
        return [call for call in reversed(calls) if call.module in self._depths]

    def outermost(self, inside: nn.Module) -> list[NetworkCall]:
        """The calls of the largest module that holds `inside`."""
        if _latest.failure is not None:
            raise _latest.failure
        holding = {m for m in self._depths if any(x is inside for x in m.modules())}
        calls = [call for call in self.all() if call.module in holding]
        top = min(calls, key=lambda call: self._depths[call.module], default=None)
        return [call for call in calls if top and call.module is top.module]

    def is_inside(self) -> bool:
        """Whether the op that is running now was called from one of the hooked modules."""
        frame: Any = sys._getframe(1)
        while frame is not None:
            if frame.f_code.co_name == "_call_impl":
                module = frame.f_locals.get("self")
                if isinstance(module, nn.Module) and module in self._depths:
                    return True
            frame = frame.f_back
        return False

    def named_tensors(self) -> dict[str, Tensor]:
        """The tensors that any call was given by keyword."""
        pairs = (
            x
            for call in self.all()
            if isinstance(call.kwargs, Mapping)
            for x in call.kwargs.items()
        )
        return {name: value for name, value in pairs if isinstance(value, Tensor)}


def _holds_a_bare_table(module: nn.Module) -> bool:
    """Whether a module of the user's own has a matrix that it could index by id."""
    is_custom = not type(module).__module__.startswith(("torch.", "transformers.", "peft."))
    return (
        is_custom
        and not hasattr(module, "in_features")
        and any(p.ndim == 2 for p in module.parameters(False))
    )
