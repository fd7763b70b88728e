"""What an eager step must be watched for, beyond its embeddings and torch's own losses."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from torch.autograd import Function

from ppl_callbacks.upstream.torch import is_custom_op

ALL_FUNCTIONS = frozenset({Function})


@dataclass
class Needs:
    """What surveys have shown that the faster way of watching must see as well."""

    head_widths: frozenset[int] = frozenset()  # follow the outputs of `F.linear` this wide
    picks: bool = False  # follow the batch's ids
    functions: frozenset[type] = frozenset()  # each may be a loss, or hold one
    saved_apply: frozenset[type] = frozenset()  # those called by a name that `apply` was saved as
    every_op: bool = False
    saw_head: bool = False  # in a step that left predictions unscored

    def see_any_loss(self, classes: int, saw_head: bool) -> None:
        """Also one that is written by hand or fused, and that no survey has met."""
        self.head_widths |= {classes}
        # Replacing `F.linear` misses a head that is a product, or a `linear` imported by name.
        self.every_op |= self.saw_head and not saw_head
        self.saw_head |= saw_head
        self.functions = self.saved_apply = ALL_FUNCTIONS

    def see_function(self, function: Any, by_saved_apply: bool) -> None:
        """Watch it alone if that can be done, and else every Function.

        Replacing a method of `Function` itself makes Python visit its hundreds of subclasses.
        """
        if is_custom_op(function):
            self.every_op = True
        elif function not in (self.saved_apply if by_saved_apply else self.functions):
            is_alone = self.functions != ALL_FUNCTIONS and self._can_be_watched_alone(function)
            self.functions = self.functions | {function} if is_alone else ALL_FUNCTIONS
            if by_saved_apply:
                self.saved_apply |= {function}
            if self.saved_apply and not is_alone:
                self.saved_apply = ALL_FUNCTIONS

    def _can_be_watched_alone(self, function: type) -> bool:
        """Not if it has an `apply` of its own, or may be made anew for each call."""
        parents = takewhile(lambda parent: parent is not Function, function.__mro__)
        has_own_apply = any("apply" in vars(x) and x not in self.functions for x in parents)
        return not has_own_apply and "<locals>" not in function.__qualname__
