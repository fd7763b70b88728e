"""Putting functions of ours in the place of torch's for a while, from any number of threads."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from typing import Any

ABSENT = object()  # what `make` is given for a method that the class only inherits

_lock = threading.Lock()


class Replacement:
    """One function of a module or a class. `make` is given it, and returns ours."""

    def __init__(self, owner: Any, name: str, make: Callable[[Any], Any]) -> None:
        self.owner, self.name, self.make = owner, name, make
        self.namespace = vars(owner)
        self.users = 0
        self.theirs: Any = None
        self.ours: Any = None


class Replaced:
    """The replacements that one user has put in. Each stays until its last user is done."""

    def __init__(self) -> None:
        self.held: list[Replacement] = []

    def put_in(self, replacements: Iterable[Replacement]) -> None:
        with _lock:
            for one in replacements:
                one.users += 1
                self.held.append(one)
                if one.users == 1:
                    theirs = one.namespace.get(one.name, ABSENT)
                    if theirs is not one.theirs and theirs is not one.ours:
                        one.theirs, one.ours = theirs, one.make(theirs)
                    setattr(one.owner, one.name, one.ours)

    def take_out(self) -> None:
        with _lock:
            while self.held:
                one = self.held.pop()
                one.users -= 1
                if one.users or one.namespace.get(one.name, ABSENT) is not one.ours:
                    continue  # if somebody has replaced ours, theirs stays
                if one.theirs is ABSENT:
                    delattr(one.owner, one.name)
                else:
                    setattr(one.owner, one.name, one.theirs)
