"""Tables and JSON for the terminal."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

MAX_NAMED_FILES = 3  # more would not fit on a line


def file_names(paths: Sequence[Path]) -> str:
    """The paths for a line of text, shortened if there are many."""
    if len(paths) > MAX_NAMED_FILES:
        return f"{paths[0]} and {len(paths) - 1:,} more files"
    return ", ".join(map(str, paths))


def one_or_list(paths: Sequence[Path]) -> str | list[str]:
    """The paths for JSON: a string for one, and a list for several."""
    return str(paths[0]) if len(paths) == 1 else [str(path) for path in paths]


def table(rows: list[list[str]]) -> str:
    """Columns as wide as they need, the first to the left and the rest to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    )


def to_json(value: Any) -> str:
    """Strict JSON, which has no infinity or NaN: those become the strings "inf" and "nan"."""

    def strict(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: strict(inner) for key, inner in item.items()}
        if isinstance(item, list):
            return [strict(inner) for inner in item]
        return str(item) if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(strict(value), indent=2)
