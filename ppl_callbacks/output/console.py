"""Text for the terminal."""

from __future__ import annotations

import textwrap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby

from tqdm import tqdm

from ppl_callbacks.findings import Finding, Report

WIDTH = 100


def say(text: str) -> None:
    tqdm.write(text)  # above a progress bar, not through it


class Notices:
    """Things worth saying once a run, as Python warnings."""

    def __init__(self, speaks: bool) -> None:
        self._speaks, self._said = speaks, set[str]()

    def once(self, text: str | None, topic: str | None = None) -> None:
        if text and self._speaks and (topic or text) not in self._said:
            self._said.add(topic or text)
            warnings.warn(f"ppl_callbacks: {text}", stacklevel=2)

    @contextmanager
    def survive(self, what: str) -> Iterator[None]:
        """Trouble in our own reporting never ends a run."""
        try:
            yield
        except Exception as error:
            self.once(f"{what} failed, and the run goes on without it: {error!r}", what)


def show_finding(found: Finding) -> str:
    lines = found.message.splitlines()
    body = [textwrap.fill(x, WIDTH, initial_indent="  ", subsequent_indent="    ") for x in lines]
    return "\n".join([f"{found.level.upper()} {found.code}", *body])


def show_report(report: Report) -> str:
    f = report.figures
    lines = [f"Step zero: the first batch{f', at step {report.step:,}' if report.step else ''}"]
    if f:
        tokens = f"over {f['tokens']:,.0f} tokens" if f["tokens"] else "as the step returned it"
        lines += [
            f"  loss        {f['loss']:.4f} {tokens}",
            f"  ln V        {f['ln_vocab']:.4f} for V = {f['vocab_size']:,.0f}",
            f"  perplexity  {_figure(f['ppl'])}: {_figure(100 * f['vocab_share'])}% of the "
            "vocabulary is in play",
        ]
    if "spread" in f:
        parts = (
            f"{'-' if f[k] < 0 else '+'} {abs(f[k]):.2f} {k}"
            for k in ("spread", "prior", "context")
        )
        lines.append(f"  split       loss = ln V {' '.join(parts)}")
    by_reason = sorted(report.not_checked, key=report.not_checked.__getitem__)
    for reason, group in groupby(by_reason, report.not_checked.__getitem__):
        codes = list(group)
        named = ", ".join(codes) if len(codes) <= 8 else f"{len(codes)} codes"
        text = f"  not checked {named}: {reason}"
        lines.append(textwrap.fill(text, WIDTH, subsequent_indent=" " * 14, break_on_hyphens=False))
    lines += map(show_finding, report.findings)
    if f and all(found.level == "note" for found in report.findings):
        lines.append("  No fault found" + (" in what was checked." if report.not_checked else "."))
    return "\n".join(lines)


def _figure(value: float) -> str:
    return f"{value:,.2f}" if 0.1 <= value < 1e9 else f"{value:.3g}"
