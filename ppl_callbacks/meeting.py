"""How the ranks exchange what each part of us has found, even when a part has failed on one."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from ppl_callbacks.distributed import Ranks
from ppl_callbacks.trouble import Trouble
from ppl_callbacks.upstream.torch import unwatched


class Meeting:
    def __init__(self, ranks: Ranks, trouble: Trouble) -> None:
        self._ranks, self._trouble = ranks, trouble

    def exchange(
        self, ours: dict[str, Any], merged: dict[str, Tensor | None] | None = None
    ) -> dict[str, list[Any]]:
        """For each part that is still on everywhere, its value on each data-parallel rank.

        Each `merged` tensor that every rank offers then takes its least values over the ranks.
        """
        ranks, off = self._ranks, self._trouble.off
        tensors = {part: tensor for part, tensor in (merged or {}).items() if tensor is not None}
        with unwatched():
            gathered = ranks.gather((off, set(tensors), ours if ranks.counts else None))
            off.update(*(theirs for theirs, _, _ in gathered))
            for part in sorted(set(tensors).intersection(*(offered for _, offered, _ in gathered))):
                ranks.take_minimum(tensors[part])
        values = [theirs for _, _, theirs in gathered if theirs is not None]
        return {part: [theirs[part] for theirs in values] for part in ours if part not in off}

    @contextmanager
    def in_turns(self) -> Iterator[Callable[[Any], list[Any]]]:
        """Gives a `gather` that ranks may call unequally often. One that has left answers None."""

        def gather(value: Any) -> list[Any]:
            with unwatched():
                return self._ranks.gather(value)

        yield gather
        while any(value is not None for value in gather(None)):
            pass
