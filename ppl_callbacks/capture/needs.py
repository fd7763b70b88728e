"""What an eager step must be watched for, beyond its embeddings and torch's own losses."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from ppl_callbacks.upstream.torch import is_custom_op


@dataclass
class Needs:
    """What surveys have shown that the faster way of watching must see as well."""

    head_widths: frozenset[int] = frozenset()  # follow the outputs of `F.linear` this wide
    picks: bool = False  # follow the batch's ids
    functions: frozenset[type] = frozenset()  # each may be a loss, or hold one
    any_function: bool = False
    # Of each Function that a survey has met: whether it could be a loss, or hold one.
    may_matter: WeakKeyDictionary[type, bool] = field(default_factory=WeakKeyDictionary)
    every_op: bool = False
    saw_head: bool = False  # in a step that left predictions unscored

    def see_any_loss(self, classes: int, saw_head: bool) -> None:
        """Also one that is written by hand or fused, and that no survey has met."""
        self.head_widths |= {classes}
        # Replacing `F.linear` misses a head that is a product, or a `linear` imported by name.
        self.every_op |= self.saw_head and not saw_head
        self.saw_head |= saw_head
        self.any_function = True

    def see_function(self, function: Any) -> None:
        if is_custom_op(function):
            self.every_op = True
        elif function not in self.functions:
            self.may_matter[function] = True
            if "<locals>" in function.__qualname__:  # it may be made anew for each call
                self.any_function = True
            else:
                self.functions |= {function}
