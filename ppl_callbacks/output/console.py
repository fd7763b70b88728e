"""Text for the terminal."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence

from tqdm import tqdm

from ppl_callbacks.findings import Finding, Report

WIDTH = 100
LABEL_WIDTH = 12
MAX_NAMED_CODES = 6  # for one reason; more are counted


def say(text: str) -> None:
    tqdm.write(text)  # above a progress bar, not through it


def show_finding(finding: Finding) -> str:
    lines = finding.message.splitlines()
    body = [textwrap.fill(x, WIDTH, initial_indent="  ", subsequent_indent="    ") for x in lines]
    return "\n".join([f"{finding.level.upper()} {finding.code}", *body])


def show_report(report: Report, new: Sequence[Finding], again: bool) -> str:
    """The whole report or, when a later batch has settled more, what is `new`."""
    at = f", at step {report.step:,}" if report.step else ""
    lines = [f"Step zero: {'a second look' if again else 'the first batch'}{at}"]
    if not again:
        lines += _figures(report)
    by_reason: dict[str, list[str]] = {}
    for code, reason in report.not_checked.items():
        by_reason.setdefault(reason, []).append(code)
    for reason, codes in () if again else by_reason.items():
        named = ", ".join(codes) if len(codes) <= MAX_NAMED_CODES else f"{len(codes)} checks"
        lines.append(_entry("not checked", f"{named}: {reason}"))
    lines += map(show_finding, new)
    ran = f"{len(report.checked)} of {len(report.checked) + len(report.not_checked)} checks ran"
    if report.pending and not any(found.level == "error" for found in report.findings):
        ran += f", and {len(report.pending)} will be tried again on the next batches"
    count = len(report.findings)
    outcome = f"{count} finding{'s' * (count > 1)}" if count else "No fault found"
    if not count and len(report.checked) < len(report.not_checked):
        outcome = "Too little was checked to tell"
    return "\n".join([*lines, f"{outcome}: {ran}."])


def _figures(report: Report) -> list[str]:
    f, lines = report.figures, []
    if f:
        tokens = f"over {f['tokens']:,.0f} tokens" if f["tokens"] else "as the step returned it"
        uniform = f"a uniform guess over {f['vocab_size']:,.0f} ids pays ln V = {f['ln_vocab']:.4f}"
        lines += [
            _entry("loss", f"{f['loss']:.4f} {tokens}; {uniform}"),
            _entry("perplexity", f"{_figure(f['ppl'])}: {_against_uniform(f['vocab_share'])}"),
        ]
    if "spread" in f:
        frequencies = f["spread"] + f["prior"]
        text = f"{frequencies:+.2f} from the ids that it favours, {f['context']:+.2f} from context"
        lines.append(_entry("vs ln V", text.replace("-0.00", "+0.00")))
    if report.reading and not report.findings:
        lines.append(_entry("", report.reading))
    if report.first_row:
        lines += [
            _entry("first row" * (not i), x) for i, x in enumerate(report.first_row.split("\n"))
        ]
    return lines


def _against_uniform(share: float) -> str:
    if 0.8 < share < 1.25:
        return "about the same as a uniform guess"
    ratio, side = (share, "worse") if share > 1 else (1 / max(share, 1e-300), "better")
    return f"{ratio:,.1f} times {side} than a uniform guess" if ratio < 1e9 else f"far {side}"


def _entry(label: str, text: str) -> str:
    first, rest = f"  {label:{LABEL_WIDTH}}", " " * (LABEL_WIDTH + 2)
    options = {"initial_indent": first, "subsequent_indent": rest, "break_on_hyphens": False}
    return textwrap.fill(text, WIDTH, **options)  # type: ignore[arg-type]


def _figure(value: float) -> str:
    return f"{value:,.2f}" if value < 1e9 else f"{value:.3g}"


def show_figures(figures: dict[str, float], step: int) -> str:
    """One line for a loop that has no logger."""
    stage = [key.removesuffix("/ppl") for key in figures if key.endswith("/ppl")]
    parts = [
        f"{name}/ppl {_figure(figures[f'{name}/ppl'])} "
        f"({figures[f'{name}/bits_per_token']:.3f} bits per token)"
        for name in stage
    ]
    return f"step {step:,}: " + ", ".join(parts)
