"""The arguments of a Function that may be a fused loss, and the options among them."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import is_dataclass
from enum import Enum
from typing import Any

import torch
from torch import Tensor

from ppl_callbacks.totals import IGNORE_INDEX
from ppl_callbacks.upstream.torch import argument_names

MAX_INT_OPTION = 2  # a flag or a reduction. A larger integer may be a count, which varies
MAX_DEPTH = 2  # of options inside lists and objects
# What an integer's name or value says of whether it is an id to ignore.
IGNORES = re.compile("ignor|pad.*(id|index)|^pad$")
IS_NO_ID = re.compile("size|chunk|block|num|count|len|dim|items|shift|reduc|rank|start|^n$|^n_")
COMMON_SIZES = {1 << bits for bits in range(9, 20)}


def flattened(args: Sequence[Any]) -> list[Any]:
    """A Function's arguments, and then the fields of any dataclass or dict among them."""
    return [*args, *[value for _, value in _fields(args)]]


def names_of(function: Any, args: Sequence[Any]) -> list[str]:
    """For each of the `flattened` arguments. Those behind `*args` have none."""
    names = [*argument_names(function), *[""] * len(args)][: len(args)]
    return [*names, *(str(name) for name, _ in _fields(args))]


def _fields(values: Iterable[Any]) -> list[tuple[Any, Any]]:
    found: list[tuple[Any, Any]] = []
    for value in values:
        if type(value) is dict:
            found += value.items()
        elif not isinstance(value, Tensor) and is_dataclass(value) and hasattr(value, "__dict__"):
            # torch puts a custom op's keyword-only arguments in a dict in such a field.
            dicts = [x for x in vars(value).values() if type(x) is dict]
            found += [*vars(value).items(), *_fields(dicts)]
    return found


def key_of(function: type, given: list[Any]) -> Hashable:
    """What a proof holds for: the Function, its options, and its tensors' numbers of axes."""
    return function, *[x.ndim if isinstance(x, Tensor) else _option(x, MAX_DEPTH) for x in given]


def _option(value: Any, depth: int) -> Any:
    """An argument as a key holds it: without the counts and tensors, which vary."""
    if type(value) is int and value > MAX_INT_OPTION:
        return int
    if value is None or isinstance(value, (int, float, str, Enum)):
        return value
    if not depth or isinstance(value, (Tensor, torch.Size, type)):
        return type(value)
    fields = value if type(value) is dict else getattr(value, "__dict__", {})
    items = value if isinstance(value, (list, tuple)) else fields.values()
    return tuple([x for item in items if (x := _option(item, depth - 1)) is not int])


def tensor_options(given: list[Any], divisor: int | None) -> tuple[tuple[int, float], ...]:
    """The place and value of each option that is given as a tensor. Reading them is a host sync."""
    found = []
    for i, x in enumerate(given):
        if isinstance(x, Tensor) and x.numel() == 1 and (x.is_floating_point() or x.ndim == 0):
            may_count = i == divisor or not x.is_floating_point()
            found += [] if may_count and x.item() > MAX_INT_OPTION else [(i, x.item())]
    return tuple(found)


def named_ignore_ids(names: list[str], given: list[Any]) -> list[int]:
    return [
        x for name, x in zip(names, given, strict=True) if type(x) is int and IGNORES.search(name)
    ]


def possible_ignore_ids(names: list[str], given: list[Any]) -> dict[int, int]:
    """By place: the integers that could be an id to ignore, if none is plainly that."""
    ints = {i: x for i, x in enumerate(given) if type(x) is int}
    if IGNORE_INDEX in ints.values() or named_ignore_ids(names, given):
        return {}
    return {
        i: x for i, x in ints.items() if x not in COMMON_SIZES and not IS_NO_ID.search(names[i])
    }
