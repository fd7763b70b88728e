"""Keys for groups, and the one chart that groups and dataloaders share."""

from __future__ import annotations

import re
from collections.abc import Collection
from urllib.parse import quote

MAX_POINTS = 500  # on one line of a chart
MAX_LINES = 20  # on one chart. With more, it cannot be read; W&B shows 10,000 points in all


def thinned(points: list[list[float]]) -> list[list[float]]:
    """At most `MAX_POINTS` of the points, with the latest among them."""
    return points if len(points) <= MAX_POINTS else points[::-2][::-1]


def group_key(label: str, loaders: Collection[str]) -> str:
    """A label as one part of a key, which no other label and no dataloader's name can give.

    A slash would add a level, W&B reads `*` as a pattern and `.` as nesting, and a CSV file's
    header is one line. So all but letters, digits and a few signs are percent-encoded.
    """
    key = re.sub(r"[^\w +=@-]", lambda match: quote(match[0], safe="").replace(".", "%2E"), label)
    return f"group:{key}" if key in loaders or not key.strip() else key
