"""Findings for runs that log to TensorBoard or to CSV files."""

from __future__ import annotations

import json
import textwrap
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ppl_callbacks.findings import Finding


def append_findings(folder: str | Path, findings: Sequence[Finding]) -> None:
    """One JSON object a line, in `findings.jsonl`."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    with Path(folder, "findings.jsonl").open("a", encoding="utf-8") as file:
        file.writelines(json.dumps(asdict(finding)) + "\n" for finding in findings)


def add_to_tensorboard(writer: Any, findings: Sequence[Finding]) -> None:
    for finding in findings:
        # Indented, so that TensorBoard's Markdown leaves the text as it is.
        text = textwrap.indent(
            f"{finding.level.upper()} {finding.code}\n{finding.message}", " " * 4
        )
        writer.add_text(f"findings/{finding.code}", text, finding.step)
