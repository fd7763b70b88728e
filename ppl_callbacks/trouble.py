"""What we do about our own bugs, and how we say things that are not findings."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from functools import partial

from ppl_callbacks.findings import StepZeroError

STRICT = "PPL_CALLBACKS_STRICT"  # set to 1, a bug of ours raises

_log = logging.getLogger("ppl_callbacks")


class Notices:
    """Says each thing once a run. They are log records, since users turn warnings into errors."""

    def __init__(self, speaks: bool) -> None:
        self._speaks, self._said = speaks, set[str]()

    def once(self, text: str | None, topic: str | None = None) -> None:
        if text and self._speaks and (topic or text) not in self._said:
            self._said.add(topic or text)
            _log.warning("ppl_callbacks: %s", text)


class Trouble:
    """Keeps a bug of ours from ending a run: it prints once, and that part is switched off.

    `off` travels with the next collective, so that the other ranks switch the part off too.
    """

    def __init__(self) -> None:
        self.off: set[str] = set()
        self._printed: set[str] = set()

    def report(self, part: str, error: Exception, switch_off: bool = True) -> None:
        if os.environ.get(STRICT) == "1":
            raise error
        if switch_off:
            self.off.add(part)
        if part not in self._printed:
            self._printed.add(part)
            effect = "is switched off for this run" if switch_off else "will be tried again"
            message = "ppl_callbacks: %s failed and %s. Training goes on."
            _log.error(message, part, effect, exc_info=error)

    def guard(self, part: str, switch_off: bool = True) -> Guard:
        """Report an exception in the block. A logger's may pass, so it is not switched off."""
        return Guard(partial(self.report, part, switch_off=switch_off))


class Guard:
    """A class, since a generator made anew for each step would cost several times as much."""

    def __init__(self, report: Callable[[Exception], None]) -> None:
        self._report = report

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        if not isinstance(error, Exception) or isinstance(error, StepZeroError):
            return False
        self._report(error)
        return True
