"""Validation text with each token shaded by what it cost."""

from __future__ import annotations

import codecs
import html
from collections.abc import Callable, Sequence

from ppl_callbacks.feature import Page, Table
from ppl_callbacks.monitor.token_costs import TokenCosts
from ppl_callbacks.totals import Totals

DARKEST_BITS = 16
COSTLIEST = 100  # tokens in the table

PAGE = f"""<!doctype html><meta charset="utf-8"><style>
body {{ font: 14px/1.7 monospace; margin: 1em; color: #111; background: #fff }}
pre {{ white-space: pre-wrap; font: inherit; border-top: 1px solid #ccc; padding-top: .6em }}
span {{ box-shadow: inset 1px 0 #fff }}
</style><p>Scored tokens. White costs 0 bits, and the darkest {DARKEST_BITS} or more.
Point at a token for its figure.</p>"""


def token_charts(costs: TokenCosts, spell: Callable[[int], bytes]) -> dict[str, Page | Table]:
    """The shaded text, and a table of the tokens that cost most in all."""
    rows = [
        [spell(i).decode(errors="backslashreplace"), i, x.tokens, x.bits_per(1), x.bits_per_token]
        for i, x in costs.costliest(COSTLIEST)
    ]
    return {
        "val/bits_by_token": Page(token_page(costs.sequences, spell)),
        "val/costliest_tokens": Table(["token", "id", "count", "bits", "bits_per_token"], rows),
    }


def token_page(
    sequences: Sequence[Sequence[tuple[int, float]]], spell: Callable[[int], bytes]
) -> str:
    """From (id, nats) pairs. A character that tokens split is shown with its last token."""
    blocks = []
    for sequence in sequences:
        decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        spans, pending = [], Totals()
        for token, nats in sequence:
            pending += Totals(nats, 1)
            if text := decode(spell(token)):
                bits, pending = pending.bits_per(1), Totals()
                shade = 0.75 * min(1.0, bits / DARKEST_BITS)
                shown = html.escape(text).replace("\n", "↵\n")
                style = f"background:rgba(230,80,20,{shade:.2f})"
                spans.append(f'<span style="{style}" title="{bits:.1f} bits">{shown}</span>')
        blocks.append(f"<pre>{''.join(spans)}</pre>")
    return PAGE + "\n".join(blocks)
