"""Every private name of torch, Lightning and transformers that we lean on.

Where one is gone, its function gives the answer that makes us do less.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from typing import Any, TypeVar

import torch
from torch import nn

F = TypeVar("F", bound=Callable[..., Any])
ModuleCall = tuple[nn.Module, tuple[Any, ...], dict[str, Any]]

# torch


def never_compiled_alone(function: F) -> F:
    """Dynamo still inlines it, but makes no graph of its own for it between graph breaks."""
    with suppress(AttributeError):
        frames: Any = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def runs_while_tracing(function: F) -> F:
    """`torch.compiler.assume_constant_result`, without its second spent importing Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def in_vmap_or_grad() -> bool:
    """Tensors under a `torch.func` transform cannot be used outside it."""
    return getattr(torch._C, "_are_functorch_transforms_active", bool)()


def top_function_mode() -> Any:
    return getattr(torch.overrides, "_get_current_function_mode", object)()


class PreHooks:
    """Forward pre-hooks that come and go in every step, at a tenth of the public call's cost."""

    def __init__(self) -> None:
        self._tables: list[dict[Any, Any]] = []

    def __bool__(self) -> bool:
        return bool(self._tables)

    def add(self, module: Any, hook: Callable[..., None]) -> None:
        if (table := vars(module).get("_forward_pre_hooks")) is not None:
            table[id(self)] = hook
            self._tables.append(table)

    def clear(self) -> None:
        while self._tables:
            self._tables.pop().pop(id(self), None)


def running_modules() -> Iterator[ModuleCall]:
    """The module calls that the user's step is inside just now, innermost first."""
    frame: Any = sys._getframe(1)
    while frame and frame.f_code.co_name not in ("wrapped_forward", "_call_strategy_hook"):
        if frame.f_code.co_name == "_call_impl":
            names = frame.f_locals
            if isinstance(names.get("self"), nn.Module) and {"args", "kwargs"} <= names.keys():
                yield names["self"], names["args"], names["kwargs"]
        frame = frame.f_back


def holds_compiled(root: nn.Module) -> bool:
    names = ("_compiled_call_impl", "_compiler_ctx")
    return any("_orig_mod" in m._modules or any(map(vars(m).get, names)) for m in root.modules())


def spy_on_compiled(root: nn.Module, tell: Callable[[ModuleCall], None]) -> ExitStack:
    """Report calls of compiled submodules from outside their graphs, until the stack closes."""
    undo = ExitStack()
    for module in root.modules():
        if isinstance(inner := module._modules.get("_orig_mod"), nn.Module):
            hook = lambda _, args, kwargs, inner=inner: tell((inner, args, kwargs))  # noqa: E731
            undo.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
        elif compiled := vars(module).get("_compiled_call_impl"):

            def spy(*args: Any, _call: Any = (module, compiled), **kwargs: Any) -> Any:
                tell((_call[0], args, kwargs))
                return _call[1](*args, **kwargs)

            vars(module)["_compiled_call_impl"] = spy
            undo.callback(vars(module).update, _compiled_call_impl=compiled)
    return undo


def saved_tensors_reusable() -> bool:
    """False under offloading or selective checkpointing, which allow one backward pass."""
    try:
        hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
        plain = hooks is None or hooks[0].__module__ == "torch.utils.checkpoint"
        return plain and not torch._C._len_torch_dispatch_stack()
    except AttributeError:
        return False


# transformers


def was_loaded(parameter: nn.Parameter) -> bool:
    return getattr(parameter, "_is_hf_initialized", False)


# Lightning


def logger_step(trainer: Any) -> int:
    """The x value of Lightning's own points. Unlike `global_step`, it ignores extra optimizers."""
    return getattr(trainer.fit_loop.epoch_loop, "_batches_that_stepped", trainer.global_step)


def is_accumulating(trainer: Any) -> bool:
    return getattr(trainer.fit_loop, "_should_accumulate", bool)()


def evaluation_results(trainer: Any) -> list[dict[str, Any]]:
    """The dicts that `validate` or `test` will print and return. Ask before the epoch's end."""
    return getattr(getattr(trainer, "_active_loop", None), "_logged_outputs", [])


def flat_loaders(trainer: Any) -> list[Any]:
    """The dataloaders of the evaluation under way, or a None for each."""
    combined = getattr(getattr(trainer, "_active_loop", None), "_combined_loader", None)
    counts = trainer.num_test_batches if trainer.testing else trainer.num_val_batches
    return [None] * len(counts) if combined is None else combined.flattened


def on_skipped_evaluation(trainer: Any, join: Callable[[], None]) -> ExitStack:
    """Call `join` where Lightning skips a pass, hooks and all, on a rank without batches."""
    undo = ExitStack()
    for loop in (trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop):

        def run(loop: Any = loop, original: Any = loop.run) -> Any:
            results = original()
            if getattr(loop, "skip", False):
                join()
            return results

        loop.run = run
        undo.callback(delattr, loop, "run")
    return undo


def wandb_key(logger: Any, key: str) -> str:
    """The name that `WandbLogger(prefix=...)` gives a key."""
    prefix = getattr(logger, "_prefix", "")
    return f"{prefix}{logger.LOGGER_JOIN_CHAR}{key}" if prefix else key
