"""From every rank's evidence to findings, with each cause once and none of its echoes."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ppl_callbacks.findings import Finding, explained
from ppl_callbacks.step_zero.missing import Missing
from ppl_callbacks.step_zero.rule import SPOILERS, Evidence, Fault, Rule

LOSS_SIZE_CODES = ("loss-too-low", "loss-too-high")  # told beside whatever caused them

Gathered = Mapping[Evidence, Any]  # one rank's values, and a `Missing` for each that it lacks


@dataclass
class Verdict:
    """Every code that was judged is in exactly one of these, unless it passed."""

    findings: dict[str, Finding] = field(default_factory=dict)  # silenced ones too
    missing: dict[str, Missing] = field(default_factory=dict)


def judge(
    rules: Iterable[Rule],
    ranks: Mapping[int, Gathered],
    ignore: Collection[str] = (),
    earlier: Collection[str] = (),
) -> Verdict:
    """`earlier` are the codes found on an earlier batch."""
    verdict = Verdict()
    for rule in rules:
        if rule.code in verdict.findings:
            continue
        causes = [code for code in rule.echo_of if code in verdict.findings or code in earlier]
        if rule.code not in LOSS_SIZE_CODES:
            causes += [c for c in SPOILERS if c in verdict.findings and c not in ignore]
        try:
            if causes:
                retry = "batch" if causes == ["no-targets"] else None
                raise Missing(f"fix {causes[0]} first", retry)  # type: ignore[arg-type]
            if finding := _run(rule, ranks):
                verdict.findings[rule.code] = finding
                verdict.missing.pop(rule.code, None)
        except Missing as missing:
            verdict.missing[rule.code] = missing
    return verdict


def _run(rule: Rule, ranks: Mapping[int, Gathered]) -> Finding | None:
    lacking, values = [], {}
    for rank, gathered in ranks.items():
        needed = [gathered.get(x, Missing("no training batch has run")) for x in rule.needs]
        if missing := [value for value in needed if isinstance(value, Missing)]:
            lacking += missing
        else:
            optional = [gathered.get(evidence) for evidence in rule.may_use]
            values[rank] = [*needed, *(None if isinstance(x, Missing) else x for x in optional)]
    if rule.across_ranks and not lacking:
        fault = rule.check(*map(list, zip(*values.values(), strict=True)))
        return _finding(rule, fault, "") if fault else None
    for rank, arguments in () if rule.across_ranks else values.items():
        if fault := rule.check(*arguments):
            return _finding(rule, fault, f"on rank {rank}, " * (len(ranks) > 1))
    if lacking:
        raise lacking[0]
    return None


def _finding(rule: Rule, fault: Fault, where: str) -> Finding:
    message = explained(where + fault.seen, fault.meaning, fault.fix)
    silence = f'If this is meant: StepZeroCheck(ignore=["{rule.code}"]).'
    return Finding(rule.code, fault.level or rule.level, f"{message}\n{silence}")


def evidence_of(rules: Sequence[Rule]) -> list[Evidence]:
    return list(dict.fromkeys(x for rule in rules for x in (*rule.needs, *rule.may_use)))
