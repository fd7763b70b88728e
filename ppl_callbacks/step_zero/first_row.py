"""One row of the first batch, drawn so that a person sees a wrong template or mask at once."""

from __future__ import annotations

from itertools import groupby

from ppl_callbacks.step_zero.evidence.rows import grid, pad_ids
from ppl_callbacks.step_zero.examined import ExaminedStep

MAX_ITEMS, MAX_TEXT_CHARS = 48, 200


def first_row(step: ExaminedStep) -> str:
    """Special tokens by name, other text as counts, and what is scored in brackets."""
    rows, vocabulary = grid(step), step.vocabulary
    row = int(rows.scored.any(1).int().argmax())
    names = {i: "<pad>" for i in pad_ids(step) if rows.real is not None} | vocabulary.names
    cells = [
        x for x in zip(rows.ids[row].tolist(), rows.scored[row].tolist(), strict=True) if x[0] >= 0
    ]
    items = []
    for scored, stretch in groupby(cells, lambda cell: cell[1]):
        words = []
        for name, run in groupby((i for i, _ in stretch), names.get):
            ids = list(run)
            if name is not None:
                words.append(name if len(ids) == 1 else f"{name} x{len(ids)}")
            elif step.options.show_text and vocabulary.tokenizer is not None:
                text = vocabulary.tokenizer.decode(ids)
                words.append(repr(text[:MAX_TEXT_CHARS] + "..." * (len(text) > MAX_TEXT_CHARS)))
            else:
                words.append(f"{len(ids):,} token{'s' * (len(ids) > 1)}")
        if scored:
            words[0] = f"[{words[0]}"
            words[-1] += "]"
        items += words
    if len(items) > MAX_ITEMS:
        items = [*items[: MAX_ITEMS * 3 // 4], "...", *items[-MAX_ITEMS // 4 :]]
    count = sum(scored for _, scored in cells)
    return f"{' '.join(items)}\n{count:,} of {len(cells):,} tokens are scored, shown in brackets"
