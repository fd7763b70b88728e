"""One row of the first batch, drawn so that a person sees a wrong template or mask at once."""

from __future__ import annotations

from itertools import groupby

from ppl_callbacks.step_zero.evidence.rows import grid
from ppl_callbacks.step_zero.examined import ExaminedStep

MAX_ITEMS, MAX_TEXT_CHARS = 48, 200
PADDING = 1 << 40  # an id that no vocabulary has


def first_row(step: ExaminedStep) -> str:
    """Special tokens by name, other text as counts, and what is scored in brackets."""
    rows, vocabulary = grid(step), step.vocabulary
    row = int(rows.scored.any(1).int().argmax())
    names, ids = vocabulary.names | {PADDING: "<pad>"}, rows.ids[row]
    if rows.real is not None:  # its id is often the stop token's, which it must not be taken for
        ids = ids.masked_fill(~rows.real[row] & (ids >= 0), PADDING)
    cells = [x for x in zip(ids.tolist(), rows.scored[row].tolist(), strict=True) if x[0] >= 0]
    items = []
    for scored, stretch in groupby(cells, lambda cell: cell[1]):
        words = []
        for name, run in groupby((i for i, _ in stretch), names.get):
            alike = list(run)
            if name is not None:
                words.append(name if len(alike) == 1 else f"{name} x{len(alike)}")
            elif step.options.show_text and vocabulary.tokenizer is not None:
                text = vocabulary.tokenizer.decode(alike)
                words.append(repr(text[:MAX_TEXT_CHARS] + "..." * (len(text) > MAX_TEXT_CHARS)))
            else:
                words.append(f"{len(alike):,} token{'s' * (len(alike) > 1)}")
        if scored:
            words[0] = f"[{words[0]}"
            words[-1] += "]"
        items += words
    if len(items) > MAX_ITEMS:
        items = [*items[: MAX_ITEMS * 3 // 4], "...", *items[-MAX_ITEMS // 4 :]]
    count = sum(scored for _, scored in cells)
    return f"{' '.join(items)}\n{count:,} of {len(cells):,} tokens are scored, shown in brackets"
