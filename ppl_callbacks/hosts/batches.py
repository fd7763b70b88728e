"""The iterable that a `Loop` hands back."""

from __future__ import annotations

import atexit
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import suppress
from inspect import GEN_SUSPENDED, getgeneratorstate
from weakref import WeakSet, ref

type Turns[T] = Generator[T, bool | None, None]  # yields batches, and is sent True to end early

_started: WeakSet[Turns] = WeakSet()


@atexit.register
def _close_all() -> None:
    """Python would close them later, when the modules that they need are gone."""
    for turns in list(_started):
        with suppress(ValueError):  # it is running in another thread
            turns.close()


class Generators:
    """Those of training, or of evaluation. The user's loops own them, and one is open at a time."""

    def __init__(self) -> None:
        self._made: list[ref[Turns]] = []

    def add[T](self, turns: Turns[T]) -> Turns[T]:
        _started.add(turns)
        self._made.append(ref(turns))
        return turns

    def end(self) -> None:
        """End the open one, if there is one, as `break` would."""
        self._made = [x for x in self._made if x() is not None]
        for turns in filter(None, [x() for x in self._made]):
            if getgeneratorstate(turns) == GEN_SUSPENDED:
                with suppress(StopIteration):
                    turns.send(True)


class Batches[T]:
    """Each `for` over it has a generator of its own, so `break` closes that."""

    def __init__(self, batches: Iterable[T], start: Callable[[], Turns[T]]) -> None:
        self._batches, self._start = batches, start
        self._drawn: Turns[T] | None = None  # by `next`

    def __iter__(self) -> Iterator[T]:
        return self._start()

    def __next__(self) -> T:
        self._drawn = self._drawn or self._start()
        return next(self._drawn)

    def __len__(self) -> int:
        return len(self._batches)  # type: ignore[arg-type]
