"""What a step-zero rule is."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ppl_callbacks.findings import Level

if TYPE_CHECKING:
    from ppl_callbacks.step_zero.examined import ExaminedStep

Evidence = Callable[["ExaminedStep"], Any]  # gives a small picklable value, or raises `Missing`

# After one of these nothing else in the batch can be trusted.
SPOILERS = ("ids-out-of-range", "non-finite", "wrong-loss-input", "no-targets")


@dataclass(frozen=True)
class Fault:
    """What a rule saw, what that means, and what to change."""

    seen: str
    meaning: str
    fix: str
    level: Level | None = None  # where this case differs from the rule's own level


@dataclass(frozen=True)
class Rule:
    code: str
    level: Level
    check: Callable[..., Fault | None]
    needs: tuple[Evidence, ...]
    may_use: tuple[Evidence, ...]
    echo_of: tuple[str, ...]
    across_ranks: bool


def rule(
    code: str,
    level: Level,
    needs: tuple[Evidence, ...],
    may_use: tuple[Evidence, ...] = (),
    echo_of: tuple[str, ...] = (),
    across_ranks: bool = False,
) -> Callable[[Callable[..., Fault | None]], Rule]:
    """Declare a rule. Its function gets the values of `needs` and then of `may_use`.

    Args:
        needs: Without any of these the rule is not run, and its code reads "not checked".
        may_use: Passed as None where it is missing.
        echo_of: Codes, earlier in `RULES`, whose fault would set this rule off as well.
        across_ranks: Pass lists of all ranks' values. Otherwise it is run for each rank.
    """
    return lambda check: Rule(code, level, check, needs, may_use, echo_of, across_ranks)
