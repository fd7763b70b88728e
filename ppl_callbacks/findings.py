"""What the checks say, and the error that stops a run."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

Level = Literal["note", "warning", "error"]
WRAPPER = re.compile(r"_(forward_module|orig_mod|(fsdp|checkpoint)_wrapped_module)\.")


@dataclass(frozen=True)
class Finding:
    """One thing that a check saw: a fixed `code`, a `level` and a `message` for people.

    >>> [f.code for f in check.report.findings if f.level == "error"]  # doctest: +SKIP
    ['answer-visible']
    """

    code: str
    level: Level
    message: str
    step: int | None = None  # at which the fault showed


def explained(seen: str, meaning: str, fix: str) -> str:
    """A finding's message."""
    return f"Seen: {seen}\nMeaning: {meaning}\nFix: {fix}"


def finding(code: str, level: Level, seen: str, meaning: str, fix: str) -> Finding:
    return Finding(code, level, explained(seen, meaning, fix))


def listed(items: Sequence[object], most: int = 3) -> str:
    """The first few of some names or ids, for a message."""
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(map(str, items[:most])) + more


def listed_parameters(names: Sequence[str]) -> str:
    """As the user knows them, without what wrappers add."""
    return listed([WRAPPER.sub("", name) for name in names])


@dataclass(frozen=True)
class Report:
    """The verdict on the first batch. `not_checked` maps a code to the reason.

    `checked` are the codes whose checks ran. `first_row` draws one row of the batch.
    """

    step: int = 0
    figures: dict[str, float] = field(default_factory=dict)
    findings: tuple[Finding, ...] = ()
    not_checked: dict[str, str] = field(default_factory=dict)
    checked: tuple[str, ...] = ()
    first_row: str = ""
    reading: str = ""  # what the first loss says, where that is nothing to act on
    pending: tuple[str, ...] = ()  # codes in `not_checked` that the next steps may settle


class StepZeroError(RuntimeError):
    """Raised on every rank when the first batch proves a fault. `.report` has the findings.

    >>> try:  # doctest: +SKIP
    ...     trainer.fit(module)
    ... except StepZeroError as error:
    ...     print(error.report.findings[0].code)
    """

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report

    def __str__(self) -> str:
        errors = [f for f in self.report.findings if f.level == "error"]
        return "\n".join(f"{error.code}\n{error.message}" for error in errors)


def known_codes(option: str, given: str | Iterable[str], codes: Iterable[str]) -> tuple[str, ...]:
    """An option's codes as a tuple, refusing any that does not exist."""
    chosen = (given,) if isinstance(given, str) else tuple(given)
    if unknown := [code for code in chosen if code not in codes]:
        raise ValueError(f"{option} got the unknown code {unknown[0]!r}. Use: {', '.join(codes)}.")
    return chosen
