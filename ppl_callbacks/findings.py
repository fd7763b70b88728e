"""What the checks say, and the error that stops a run."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

Level = Literal["note", "warning", "error"]


@dataclass(frozen=True)
class Finding:
    """One thing that a check saw: a fixed `code`, a `level` and a `message` for people.

    >>> [f.code for f in check.report.findings if f.level == "error"]  # doctest: +SKIP
    ['answer-visible']
    """

    code: str
    level: Level
    message: str


def finding(code: str, level: Level, seen: str, meaning: str, fix: str) -> Finding:
    return Finding(code, level, f"Seen: {seen}\nMeaning: {meaning}\nFix: {fix}")


@dataclass(frozen=True)
class Report:
    """The verdict on the first batch. `not_checked` maps a code to the reason."""

    step: int = 0
    figures: dict[str, float] = field(default_factory=dict)
    findings: tuple[Finding, ...] = ()
    not_checked: dict[str, str] = field(default_factory=dict)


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
