"""The iterable that a `Loop` hands back."""

from __future__ import annotations

import atexit
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import suppress
from typing import Generic, TypeVar
from weakref import WeakSet

T = TypeVar("T")
Turns = Generator[T, bool | None, None]  # yields batches, and is sent True to end early

_started: WeakSet[Turns] = WeakSet()


@atexit.register
def _close_all() -> None:
    """Python would close them later, when the modules that they need are gone."""
    for turns in list(_started):
        with suppress(ValueError):  # it is running in another thread
            turns.close()


class Batches(Generic[T]):
    """Each `for` over it owns its generator, so `break` closes that."""

    def __init__(self, batches: Iterable[T], start: Callable[[], Turns[T]]) -> None:
        self._batches, self._start = batches, start
        self._drawn: Turns[T] | None = None  # by `next`

    def __iter__(self) -> Iterator[T]:
        return self._new_turns()

    def __next__(self) -> T:
        self._drawn = self._drawn or self._new_turns()
        return next(self._drawn)

    def __len__(self) -> int:
        return len(self._batches)  # type: ignore[arg-type]

    def close(self) -> None:
        """After drawing batches with `next`: end as `break` would, and log what is left."""
        if self._drawn is not None:
            with suppress(StopIteration):
                self._drawn.send(True)

    def _new_turns(self) -> Turns[T]:
        _started.add(turns := self._start())
        return turns
