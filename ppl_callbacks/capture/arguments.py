"""The arguments of a Function that may be a fused loss, and the options among them."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import is_dataclass
from enum import Enum
from typing import Any

from torch import Tensor

MAX_INT_OPTION = 2  # a flag or a reduction. A larger integer may be a count, which varies


def flattened(args: Any) -> list[Any]:
    """A Function's arguments, with the fields of any dataclass among them."""
    others = [arg for arg in args if not isinstance(arg, Tensor)]
    if not (records := [arg for arg in others if is_dataclass(arg) and hasattr(arg, "__dict__")]):
        return [*args]
    fields = [value for record in records for value in vars(record).values()]
    # torch puts a custom op's keyword-only arguments in a dictionary in such a field.
    return [*args, *fields, *(x for field in fields if type(field) is dict for x in field.values())]


def key_of(function: type, given: list[Any]) -> Hashable:
    """What a proof holds for: the Function, its options, and its tensors' numbers of axes."""
    key: list[Any] = [function]
    for x in given:
        if isinstance(x, Tensor):
            key.append(x.ndim)
        elif type(x) is int and x > MAX_INT_OPTION:
            key.append(int)
        elif x is None or isinstance(x, (int, float, str, Enum)):
            key.append(x)
    return tuple(key)
