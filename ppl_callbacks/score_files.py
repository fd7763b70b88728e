"""Saves and loads an evaluation pass's sums by sequence, for `ppl-callbacks compare`."""

from __future__ import annotations

import re
import secrets
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

FORMAT, VERSION = "ppl-callbacks scores", 1
COLUMNS = {
    "hashes": torch.int64,
    "nats": torch.float64,
    "tokens": torch.int64,
    "groups": torch.int64,
}
PASS_NAME = re.compile(r"pass-(\d+)-.*\.pt")
MAX_STAGE_CHARS = 40  # in a file's name; the file itself holds the whole stage


@dataclass(frozen=True)
class SequenceScores:
    """One evaluation pass, with an entry in each tensor for each scored sequence.

    A hash is `high * 2**24 + low`, from the `HASH` columns of `sequences.row_sums`. It depends on
    the sequence's scored targets alone, and may repeat. `groups` indexes `group_names`, and is -1
    for a sequence in no group.
    """

    hashes: Tensor
    nats: Tensor
    tokens: Tensor
    groups: Tensor
    group_names: list[str]
    stage: str
    step: int


def save_pass(folder: Path | str, scores: SequenceScores) -> Path:
    """Write the scores to a new file in the folder, numbered after those already there."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    number = 1 + max((number for number, _ in _passes(folder)), default=0)
    stage = re.sub(r"[^A-Za-z0-9_]+", "_", scores.stage)[:MAX_STAGE_CHARS]
    # The random ending keeps two processes that take the same number from sharing a file.
    path = folder / f"pass-{number:04d}-{stage}-step{scores.step}-{secrets.token_hex(3)}.pt"
    # Copied, because saving a view writes the whole tensor behind it.
    columns = {
        name: getattr(scores, name).detach().cpu().to(dtype, copy=True)
        for name, dtype in COLUMNS.items()
    }
    about = {
        "format": FORMAT,
        "version": VERSION,
        "group_names": [str(name) for name in scores.group_names],
        "stage": str(scores.stage),
        "step": int(scores.step),
    }
    partial = path.with_suffix(".partial")
    try:
        with partial.open("wb") as file:
            torch.save(about | columns, file)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    return path


def find_pass(path: Path | str) -> Path:
    """The pass that was saved last in a folder. A file stands for itself."""
    path = Path(path)
    if not path.is_dir():
        return path
    if not (passes := _passes(path)):
        raise ValueError(
            f"{path} holds no saved scores. Give the folder that PerplexityMonitor's save_scores "
            "or eval's --save-scores wrote to."
        )
    return max(passes)[1]


def load_pass(path: Path | str) -> SequenceScores:
    """Read a scores file, or a folder's latest. No code in the file is run."""
    path = find_pass(path)
    not_scores = ValueError(
        f"{path} is not a scores file, or is damaged. Give one that PerplexityMonitor's "
        "save_scores or eval's --save-scores wrote."
    )
    with path.open("rb") as file:
        try:
            saved = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # torch raises many kinds for a file that is not its own
            raise not_scores from error
    if not isinstance(saved, dict) or saved.get("format") != FORMAT:
        raise not_scores
    if saved["version"] != VERSION:
        raise ValueError(
            f"{path} is a version {saved['version']} scores file, and this release reads version "
            f"{VERSION}. Upgrade ppl-callbacks."
        )
    fields = [*COLUMNS, "group_names", "stage", "step"]
    return SequenceScores(**{name: saved[name] for name in fields})


def _passes(folder: Path) -> list[tuple[int, Path]]:
    """Each saved pass with its number, which unlike a file's time survives copying."""
    matches = ((PASS_NAME.fullmatch(path.name), path) for path in folder.iterdir())
    return [(int(match[1]), path) for match, path in matches if match]
