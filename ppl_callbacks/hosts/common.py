"""Small things that more than one host does."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial, update_wrapper
from typing import Any

from ppl_callbacks.feature import Feature


def wrap(undo: ExitStack, owner: Any, name: str, wrapper: Callable) -> None:
    """Have `wrapper(method, ...)` stand for one object's method, until `undo` closes."""
    method = getattr(owner, name)
    if name in vars(owner):
        undo.callback(setattr, owner, name, method)
    else:
        undo.callback(vars(owner).pop, name, None)
    setattr(owner, name, update_wrapper(partial(wrapper, method), method, updated=()))


def distinct[F: Feature](callbacks: Sequence[F]) -> list[F]:
    """The callbacks, checked to be ours and of different kinds."""
    for callback in callbacks:
        if not isinstance(callback, Feature):
            raise TypeError(
                "Expected StepZeroCheck(), PerplexityMonitor() or PerplexityAlarms(), but got "
                f"{callback!r}."
            )
        if (
            sum(other.name == callback.name for other in callbacks if isinstance(other, Feature))
            > 1
        ):
            raise ValueError(f"{callback.name} was given twice. Remove one.")
    return list(callbacks)


def all_three() -> list[Feature]:
    from ppl_callbacks import PerplexityAlarms, PerplexityMonitor, StepZeroCheck

    return [StepZeroCheck(), PerplexityMonitor(), PerplexityAlarms()]


def states_of(features: Sequence[Feature]) -> dict[str, Any]:
    return {feature.name: state for feature in features if (state := feature.state_dict())}


def load_states(features: Sequence[Feature], states: dict[str, Any]) -> None:
    for feature in features:
        if feature.name in states:
            feature.load_state_dict(states[feature.name])


def inner_optimizer(optimizer: Any) -> Any:
    """The torch optimizer inside Fabric's or Accelerate's wrapper."""
    while (inner := getattr(optimizer, "optimizer", None)) is not None and inner is not optimizer:
        optimizer = inner
    return optimizer


def with_set_name(key: str, name: str, prefix: str) -> str:
    """`val/ppl` as `val/{name}/ppl`, for a set that is evaluated in a pass of its own."""
    stage, _, rest = key.removeprefix(prefix).partition("/")
    return f"{prefix}{stage}/{name}/{rest}" if name and stage in ("val", "test") else key
