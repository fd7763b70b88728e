"""The two ways in which a step's ops reach the recorder. Both are undone when the step ends.

A torch function mode sees every op, and is the only thing that a compiled graph will run. But it
slows a small eager model by a quarter. So once a survey under the mode has shown what matters,
eager steps replace just the few functions that do, and follow tagged tensors by their class.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from threading import get_ident
from typing import Any
from weakref import WeakValueDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd import Function
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode

from ppl_callbacks.capture import ops
from ppl_callbacks.capture.functions import Functions
from ppl_callbacks.capture.losses import is_ordinary
from ppl_callbacks.capture.recorder import LINEAR_CROSS_ENTROPY, Recorder
from ppl_callbacks.capture.replacements import Replaced, Replacement
from ppl_callbacks.capture.tags import TAG
from ppl_callbacks.upstream.dynamo import (
    Traces,
    loss_module_shortcut,
    may_take_notes,
    never_compiled_alone,
    without_shortcut,
)
from ppl_callbacks.upstream.frames import in_traced_graph
from ppl_callbacks.upstream.torch import (
    CONTEXT_CLASS,
    LOSS_FUNCTIONS,
    function_of,
    has_saved_tensor_hooks,
    in_backward,
    in_vmap_or_grad,
    is_custom_op,
    is_unwatched,
    without_subclasses,
)

_SEEN_WHERE_REPLACED = {*ops.LOSSES, "embedding", "linear"}

_contexts = WeakValueDictionary[type, Replacement]()  # some Functions are made anew for each call
_open: dict[int, Watch] = {}  # by thread
latest: Recorder | None = None  # for compiled code, which cannot ask for its thread


def current() -> Watch | None:
    """The watch of this thread's step, if it is taking notes."""
    watch = _open.get(get_ident()) or _in_its_backward_pass()
    return None if watch is None or watch.recorder.paused or is_unwatched() else watch


def _in_its_backward_pass() -> Watch | None:
    """A backward pass on a GPU runs in a thread of its own."""
    watches = list(_open.values()) if _open and in_backward() else []
    return next((watch for watch in watches if watch.recorder.in_backward), None)


@never_compiled_alone
def _listener() -> Recorder | None:
    """The recorder that a replaced function reports to now."""
    if is_compiling():
        may_take_notes()  # which counts the trace, so that later steps use the mode
        return None
    watch = current()
    if watch is None or not watch.replaces or in_vmap_or_grad():
        return None
    return None if Traces.count and in_traced_graph() else watch.recorder


def _seen_loss(name: str) -> Callable[[Callable], Callable]:
    may_be_ordinary = name == "cross_entropy_loss"

    def replace(original: Callable) -> Callable:
        @never_compiled_alone
        def loss(*args: Any, **kwargs: Any) -> Any:
            if (recorder := _listener()) is None:
                return original(*args, **kwargs)
            if recorder.surveying:  # a checkpoint is running again, in the backward pass
                return recorder.see(original, args, kwargs)
            if (
                may_be_ordinary
                and len(args) == 6
                and is_ordinary(*args)
                and not (recorder.training and has_saved_tensor_hooks())
            ):
                return recorder.see_ordinary_loss(original, args)
            return recorder.see_loss(original, name, args, kwargs)

        return loss

    return replace


def _seen_embedding(original: Callable) -> Callable:
    @never_compiled_alone
    def embedding(weight: Tensor, indices: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        vectors = original(weight, indices, *args, **kwargs)
        if (recorder := _listener()) is not None and not recorder.surveying:
            recorder.see_embedding(weight, indices, vectors)
        return vectors

    return embedding


def _seen_if_wide(original: Callable) -> Callable:
    @never_compiled_alone
    def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        wide = latest is not None and weight.shape[0] in latest.needs.head_widths
        if not wide or (recorder := _listener()) is None:
            return original(input, weight, bias)
        if type(input) is not Tensor or recorder.surveying:
            return recorder.see(original, (input, weight, bias), {})
        logits = original(input, weight, bias)
        recorder.safely(recorder.note_head, "linear", [input, weight], logits)
        return logits

    return linear


def _seen_if_chunked(original: Callable) -> Callable:
    # With no options it calls `cross_entropy`, which is seen anyway.
    seen = _seen_loss("linear_cross_entropy")(original)
    return lambda *args, **kwargs: (seen if kwargs.get("options") else original)(*args, **kwargs)


def _new_context(_: Any) -> Callable:
    """An `__init__` for a Function's `ctx`, by which each call of that Function is caught.

    Replacing `apply` would miss a saved `loss = Fused.apply`. But torch makes the `ctx` before it
    looks up `forward`, so `forward` can still be replaced for that one call.
    """

    @never_compiled_alone
    def init(context: Any) -> None:
        if not is_compiling() and (watch := current()) is not None:
            watch.recorder.safely(watch.catch_forward, context)

    return init


def _any_function(_: Any) -> Callable:
    """A `__getattribute__` for the metaclass, which meets each Function just before it runs.

    Replacing a method of their base class would make Python visit its hundreds of subclasses.
    """

    @never_compiled_alone
    def getattribute(function: type, name: str) -> Any:
        found = type.__getattribute__(function, name)
        if name == CONTEXT_CLASS and not is_compiling() and (watch := current()) is not None:
            watch.meet(function, found)
        return found

    return getattribute


def _backward(original: Callable) -> Callable:
    @never_compiled_alone
    def backward(tensors: Any, *args: Any, **kwargs: Any) -> Any:
        watch = None if is_compiling() else _open.get(get_ident())
        if watch is None or watch.recorder.in_backward:
            return original(tensors, *args, **kwargs)
        return watch.backward(original, tensors, args, kwargs)

    return backward


def _for_contexts(context_class: type) -> Replacement:
    if (known := _contexts.get(context_class)) is not None:
        return known
    return _contexts.setdefault(context_class, Replacement(context_class, "__init__", _new_context))


ANY_FUNCTION = Replacement(type(Function), "__getattribute__", _any_function)
BACKWARD = Replacement(torch.autograd, "backward", _backward)
LINEAR = Replacement(F, "linear", _seen_if_wide)
LOSSES = [
    Replacement(LOSS_FUNCTIONS, name, _seen_loss(name))
    for name in ("cross_entropy_loss", "nll_loss_nd")
]
EAGER = [*LOSSES, Replacement(torch, "embedding", _seen_embedding)]
if LINEAR_CROSS_ENTROPY is not None:
    EAGER.append(Replacement(F, "linear_cross_entropy", _seen_if_chunked))


@cache
def _for_every_op(shortcut: tuple[Any, str] | None) -> list[Replacement]:
    for_dynamo = [Replacement(*shortcut, lambda _: without_shortcut)] if shortcut else []
    return [ANY_FUNCTION, *for_dynamo]


@cache
def _for_eager(heads: bool, functions: frozenset[type], any_function: bool) -> list[Replacement]:
    contexts = [_for_contexts(getattr(function, CONTEXT_CLASS)) for function in functions]
    return [*EAGER, *([LINEAR] if heads else []), *([ANY_FUNCTION] if any_function else contexts)]


class Followed(Tensor):
    """The class of a tagged tensor until its step ends, so that the ops on it are seen."""

    follows_ops = True

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = ops.name_of(func)
        others = len(types) > 1 and any(kind not in (cls, nn.Parameter, Tensor) for kind in types)
        if others or name in ("backward", "grad", "repr"):  # these must meet a plain tensor
            return _as_plain(func, args, kwargs)
        with without_subclasses():
            unseen = name in ops.SHAPE_ONLY or name in _SEEN_WHERE_REPLACED
            if unseen or is_compiling() or (watch := current()) is None:
                return func(*args, **kwargs)
            return watch.recorder.see(func, args, kwargs)


def _as_plain(func: Callable, args: Any, kwargs: dict[str, Any]) -> Any:
    leaves = torch.utils._pytree.tree_leaves((args, kwargs))
    followed: list[Tensor] = [x for x in leaves if type(x) is Followed]
    for tensor in followed:
        tensor.__class__ = Tensor
    try:
        watch = current()
        return watch.recorder.see(func, args, kwargs) if watch else func(*args, **kwargs)
    finally:
        for tensor in followed:
            tensor.__class__ = Followed if hasattr(tensor, TAG) else Tensor


def _follow(tensor: Tensor) -> None:
    if type(tensor) is Tensor:
        tensor.__class__ = Followed


class Mode(TorchFunctionMode):
    def __init__(self, recorder: Recorder, functions: Functions) -> None:
        super().__init__()
        self.recorder, self.functions = recorder, functions

    @never_compiled_alone
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        evaluates = not (is_compiling() or self.recorder.training)
        if evaluates and is_custom_op(func) and not in_traced_graph():
            return self.functions.custom_op(func, args, kwargs or {})
        return self.recorder.see(func, args, kwargs or {})


class Watch:
    """Shows one step after another to a recorder."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder, self.functions = recorder, Functions(recorder)
        self.replaces = False  # whether the replaced functions report
        self._mode, self._mode_is_on = Mode(recorder, self.functions), False
        self._replaced = Replaced()
        self._caught = Replaced()  # the `forward` that is about to run
        self._thread = 0
        self._hidden: Watch | None = None

    def start(self, every_op: bool) -> None:
        global latest
        recorder = self.recorder
        needs, wanted = recorder.needs, EAGER
        if every_op:
            wanted = _for_every_op(loss_module_shortcut())
        elif needs.functions or needs.any_function or needs.head_widths:
            wanted = _for_eager(bool(needs.head_widths), needs.functions, needs.any_function)
        self._thread = get_ident()
        self._hidden = _open.get(self._thread)  # a run inside another run's step
        _open[self._thread], latest = self, recorder
        self._replaced.put_in([*wanted, BACKWARD] if recorder.training else wanted)
        recorder.follow = None if every_op else _follow
        self.replaces, self._mode_is_on, recorder.paused = not every_op, every_op, False
        if every_op:
            self._mode.__enter__()

    def stop_seeing(self) -> None:
        """Take no more notes, but still learn from the backward pass."""
        self.recorder.paused = True
        if self._mode_is_on:
            self._mode_is_on = False
            _leave(self._mode)

    @contextmanager
    def without_mode(self) -> Iterator[None]:
        """Even paused, the mode slows each op. It stays if the user has entered one above it."""
        depth = torch._C._len_torch_function_stack()
        if not depth or torch._C._get_function_stack_at(depth - 1) is not self._mode:
            yield
            return
        torch._C._pop_torch_function_stack()
        try:
            yield
        finally:
            torch._C._push_on_torch_function_stack(self._mode)

    def stop(self) -> None:
        global latest
        self.stop_seeing()
        self._replaced.take_out()
        if self._caught.held:  # the call failed before its `forward`
            self._caught.take_out()
        if _open.get(self._thread) is self:
            del _open[self._thread]
            if self._hidden is not None:
                _open[self._thread] = self._hidden
        hidden, self._hidden = self._hidden, None
        latest = None if hidden is None else hidden.recorder

    def backward(self, original: Callable, tensors: Any, args: Any, kwargs: Any) -> Any:
        """Run a backward pass. A loss in a reentrant checkpoint gets its gradient only in there."""
        recorder = self.recorder
        recorder.drop_stray_gradients()
        if recorder.follow is None:  # else training's losses have no tags, and nobody observes
            losses = [x for x in ops.results_of(tensors) if isinstance(x, Tensor)]
            for loss in losses:
                recorder.mark_root(loss)
            if losses and not recorder.inside_functions:
                recorder.tell("before_backward", losses[0])
        if recorder.may_recompute:
            self._replaced.put_in(LOSSES)
        before = (recorder.paused, self.replaces)
        recorder.paused, self.replaces = not recorder.may_recompute, True
        recorder.in_backward = recorder.ran_backward = True
        try:
            return original(tensors, *args, **kwargs)
        finally:
            (recorder.paused, self.replaces), recorder.in_backward = before, False

    def meet(self, function: type, context_class: type) -> None:
        """Catch the calls of a Function, unless surveys have shown it to be a mere layer."""
        if self.recorder.surveying or self.recorder.needs.may_matter.get(function, True):
            self._replaced.put_in([_for_contexts(context_class)])

    def catch_forward(self, context: Any) -> None:
        """Show the Function that is about to run with this context."""
        function = function_of(context)
        once = partial(self._forward_once, context, function.forward, torch.is_grad_enabled())
        self._caught.put_in([Replacement(function, "forward", lambda _: staticmethod(once))])

    @never_compiled_alone
    def _forward_once(self, context: Any, forward: Callable, with_grad: bool, *args: Any) -> Any:
        if current() is not self:  # another thread looked it up
            return forward(*args)
        self._caught.take_out()
        return self.functions.forward(context, forward, args, with_grad)


def _leave(mode: Mode) -> None:
    """Take our mode off the stack, also from under one that the user entered later."""
    above = []
    while torch._C._len_torch_function_stack():
        if (top := torch._C._pop_torch_function_stack()) is mode:
            break
        above.append(top)
    for other in reversed(above):
        torch._C._push_on_torch_function_stack(other)
