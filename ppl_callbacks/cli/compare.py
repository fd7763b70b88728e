"""Say which of two runs predicts the same text better, from their saved scores."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from ppl_callbacks.cli.output import table, to_json
from ppl_callbacks.comparison import ROUNDING_NATS, Comparison, compare, compare_groups
from ppl_callbacks.score_files import SequenceScores, find_pass, load_pass
from ppl_callbacks.totals import Totals

VERDICTS = {
    "a_better": "A is better",
    "b_better": "B is better",
    "same": "the same",
    "unclear": "too close to call",
    "too_few_sequences": "too few sequences",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "a", type=Path, metavar="A", help="a folder of saved scores (its latest pass), or one file"
    )
    parser.add_argument("b", type=Path, metavar="B", help="the same, for the other run")


def run(args: argparse.Namespace) -> str:
    path_a, path_b = find_pass(args.a), find_pass(args.b)
    a, b = _load_finite(path_a), _load_finite(path_b)
    if (overall := compare(a, b)) is None:
        raise ValueError(
            f"{path_a} and {path_b} have no sequence in common. Score the same text with the same "
            "tokenizer and sequence length, or rank the models with eval --model A B."
        )
    groups = compare_groups(a, b)
    runs = {"a": _describe(path_a, a, overall), "b": _describe(path_b, b, overall)}
    notes = _notes(runs, overall)
    if args.json:
        by_group = {name: _figures(group) for name, group in groups.items()}
        return to_json(runs | _figures(overall) | {"groups": by_group, "notes": notes})

    heading = [
        f"{letter.upper()}: {about['file']} ({about['stage']}, step {about['step']:,})"
        for letter, about in runs.items()
    ]
    heading.append(
        f"Both scored {overall.a.tokens:,} tokens: {runs['a']['shared']:.1%} of A's text and "
        f"{runs['b']['shared']:.1%} of B's."
    )
    columns = ["sequences", "ppl A", "ppl B", "ppl B/A", "nll B-A", "stderr", "verdict"]
    rows = [["", *columns], _row("all", overall)]
    rows += [_row(f"  {name}", group) for name, group in groups.items()]
    return "\n\n".join(["\n".join(heading), table(rows), _conclusion(overall), *notes])


def _load_finite(path: Path) -> SequenceScores:
    scores = load_pass(path)
    if not scores.nats.isfinite().all():
        raise ValueError(
            f"{path} holds a loss that is NaN or infinite. Give the file of an earlier pass."
        )
    return scores


def _describe(path: Path, scores: SequenceScores, overall: Comparison) -> dict[str, Any]:
    tokens = int(scores.tokens.sum())
    about = {"file": str(path), "stage": scores.stage, "step": scores.step}
    return about | {"tokens": tokens, "shared": overall.a.tokens / tokens}


def _ppl_ratio(nll_difference: float) -> float:
    return Totals(nll_difference, tokens=1).ppl


def _figures(comparison: Comparison) -> dict[str, Any]:
    return {
        "sequences": comparison.sequences,
        "tokens": comparison.a.tokens,
        "nll_a": comparison.a.nll,
        "nll_b": comparison.b.nll,
        "ppl_a": comparison.a.ppl,
        "ppl_b": comparison.b.ppl,
        "nll_difference": comparison.difference,
        "nll_difference_stderr": comparison.stderr,
        "nll_difference_interval": list(comparison.interval),
        "ppl_ratio": _ppl_ratio(comparison.difference),
        "verdict": comparison.verdict,
    }


def _row(name: str, comparison: Comparison) -> list[str]:
    return [
        name,
        f"{comparison.sequences:,}",
        f"{comparison.a.ppl:,.3f}",
        f"{comparison.b.ppl:,.3f}",
        f"{_ppl_ratio(comparison.difference):.4f}",
        f"{comparison.difference:+.5f}",
        "-" if comparison.verdict == "too_few_sequences" else f"{comparison.stderr:.5f}",
        VERDICTS[comparison.verdict],
    ]


def _conclusion(comparison: Comparison) -> str:
    if comparison.verdict == "too_few_sequences":
        return "No verdict: an error bar needs two or more different sequences. Score more text."
    if comparison.verdict == "same":
        return f"A and B score the same, to within rounding ({ROUNDING_NATS:g} nats per token)."
    change, low, high = (_ppl_ratio(x) - 1 for x in (comparison.difference, *comparison.interval))
    measured = (
        f"B's perplexity is {abs(change):.2%} {'lower' if change < 0 else 'higher'} than A's "
        f"(95% interval: {low:+.2%} to {high:+.2%})."
    )
    if comparison.verdict == "unclear":
        return f"Too close to call. {measured}\nMore text would narrow the interval."
    return (
        f"{VERDICTS[comparison.verdict]}. {measured}\n"
        "The interval allows for the choice of text, but not for another training seed."
    )


def _notes(runs: dict[str, dict[str, Any]], overall: Comparison) -> list[str]:
    notes = []
    if any(about["shared"] < 1 for about in runs.values()):
        notes.append(
            "Only the text that both runs scored is compared, so these perplexities can differ "
            "from the logged ones."
        )
    if overall.ambiguous:
        notes.append(
            f"{overall.ambiguous:,} sequences have the same scored tokens as another, such as one "
            "answer to several prompts. They cannot be paired, which widens the interval."
        )
    return notes
