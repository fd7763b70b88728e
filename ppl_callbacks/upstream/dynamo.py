"""Private names of `torch.compile`."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from ppl_callbacks.upstream import frames


def never_compiled_alone[F: Callable[..., Any]](function: F) -> F:
    """Stop Dynamo making a graph of this function between graph breaks. It is still inlined."""
    with suppress(AttributeError):
        eval_frame: Any = torch._C._dynamo.eval_frame
        skip = eval_frame._FrameAction.SKIP
        eval_frame.set_code_exec_strategy(
            function.__code__, eval_frame._FrameExecStrategy(skip, skip)
        )
    return function


def runs_while_tracing[F: Callable[..., Any]](function: F) -> F:
    """`torch.compiler.assume_constant_result`, without the second that importing Dynamo takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


class Traces:
    """How often Dynamo has traced our code in this process."""

    count = 0


def _graph() -> Any:
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return InstructionTranslator.current_tx().output


@runs_while_tracing
def may_take_notes() -> bool:
    """Count this trace. False in a checkpoint or other subgraph, which allows no side effect."""
    Traces.count += 1
    try:
        return _graph().current_tracer.parent is None
    except AttributeError:  # AOTAutograd is tracing, after Dynamo
        return False


@runs_while_tracing
def traced_site() -> int:
    """`frames.call_site` for the code that Dynamo is tracing."""
    places, frame = [], _graph().current_tx
    while frame is not None:
        if not frames.is_library(frame.f_code.co_filename):
            places.append(hash((frame.f_code.co_filename, frame.current_instruction.positions)))
        frame = frame.parent
    return frames.intern_site(tuple(places))


def loss_module_shortcut() -> tuple[Any, str] | None:
    """Where Dynamo turns a `CrossEntropyLoss` made inside a graph into an op that no mode sees."""
    module = sys.modules.get("torch._dynamo.variables.user_defined")
    owner, name = getattr(module, "UserDefinedClassVariable", None), "_call_cross_entropy_loss"
    return (owner, name) if hasattr(owner, name) else None


def without_shortcut(_: Any, tracer: Any, args: Any, kwargs: Any) -> Any:
    """Stands in for that shortcut, and gives the same op by way of the mode."""
    from torch._dynamo.variables import UserFunctionVariable

    function: Any = _cross_entropy_module
    return UserFunctionVariable(function).call_function(tracer, args, kwargs)


def _cross_entropy_module(*options: Any, **named: Any) -> Callable:
    return lambda input, target: torch.nn.functional.cross_entropy(input, target, *options, **named)


def holds_compiled(root: nn.Module) -> bool:
    names = ("_compiled_call_impl", "_compiler_ctx")
    return any("_orig_mod" in m._modules or any(map(vars(m).get, names)) for m in root.modules())


def is_compiled_graph(function: type) -> bool:
    """Whether this `autograd.Function` is AOTAutograd's wrapper of a compiled graph."""
    return hasattr(function, "_aot_id")
