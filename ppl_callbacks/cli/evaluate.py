"""Score causal language models on a long text, with a sliding window."""

from __future__ import annotations

import argparse
import math
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch

from ppl_callbacks.alarms.rules import collapse
from ppl_callbacks.alarms.seen import entropy
from ppl_callbacks.cli.output import table, to_json
from ppl_callbacks.text.encode import encode, needed_bos
from ppl_callbacks.text.files import read_pieces
from ppl_callbacks.text.hub import load_causal_model, load_tokenizer
from ppl_callbacks.text.scoring import TextScore, gap_stderr, score_text
from ppl_callbacks.text.sizes import TokenSizes, unknown_caveat
from ppl_callbacks.text.windows import SlidingWindows, check_window
from ppl_callbacks.totals import figures

MAX_BYTES = 1 << 30
DEFAULT_WINDOW = 2048  # or the model's context, if that is shorter
COLUMNS = {
    "window": "d", "stride": "d", "tokens": ",d", "ppl": ",.3f", "nll": ".4f", "nll_stderr": ".4f",
    "bits_per_byte": ".4f", "bits_per_char": ".4f",
}  # fmt: skip

Result = tuple[dict[str, Any], TextScore]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model", required=True, nargs="+", action="extend", metavar="NAME_OR_DIR",
        help="one or more transformers causal models",
    )  # fmt: skip
    parser.add_argument("--text", type=Path, required=True, metavar="FILE", help="UTF-8 text")
    parser.add_argument(
        "--window", type=int, metavar="N",
        help=f"tokens a window (default: the model's context, at most {DEFAULT_WINDOW})",
    )  # fmt: skip
    parser.add_argument("--stride", type=int, metavar="N", help="default: half the window")


def run(args: argparse.Namespace) -> str:
    for _ in read_pieces(args.text, MAX_BYTES):  # a bad file fails before any model loads
        pass
    if args.window is not None:
        check_window(args.window, args.stride)
    results = [_evaluate(name, args) for name in args.model]
    results.sort(key=lambda result: result[0].get("bits_per_byte", math.inf))
    for better, worse in pairwise(results):
        worse[0]["notes"].append(_compare(better, worse))

    named = [result for result, _ in results]
    if args.json:
        return to_json(named if len(named) > 1 else named[0])
    rows = [["model", "tokenizer", *COLUMNS]]
    for result in named:
        cells = [
            format(result[key], form) if key in result else "-" for key, form in COLUMNS.items()
        ]
        own = result["tokenizer"] == result["model"]
        rows.append([result["model"], "its own" if own else result["tokenizer"], *cells])
    notes = [f"{result['model']}: {note}" for result in named for note in result["notes"]]
    return "\n\n".join([f"text: {args.text}", table(rows), *notes])


def _evaluate(name: str, args: argparse.Namespace) -> Result:
    model: Any = load_causal_model(name)
    tokenizer = load_tokenizer(name)
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    limit = context if context and context > 0 else math.inf
    window = args.window or int(min(limit, DEFAULT_WINDOW))
    if window > limit:
        raise ValueError(f"The window ({window}) is above the {context} tokens that {name} takes.")
    ids, bos = encode(read_pieces(args.text, MAX_BYTES), tokenizer), needed_bos(tokenizer)
    if len(ids) < 2:
        raise ValueError(f"{args.text} has fewer than two tokens under {name}'s tokenizer.")
    if ids.max() >= (known := model.get_input_embeddings().num_embeddings):
        raise ValueError(f"{name}'s tokenizer gives id {int(ids.max())}, but it embeds {known}.")
    windows, sizes = SlidingWindows(ids, window, args.stride, bos), TokenSizes(tokenizer)
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    score = score_text(model.to(device), windows, sizes, name)

    sequences = score.sequences
    result: dict[str, Any] = {
        "model": name, "tokenizer": sizes.name, "text": str(args.text), "window": window,
        "stride": windows.stride, "vocab_size": score.vocab_size,
    }  # fmt: skip
    result |= figures(sequences.totals, score.vocab_size, sequences.text)
    if not math.isnan(sequences.nll_stderr):
        result["nll_stderr"] = sequences.nll_stderr
    leak = collapse(sequences.totals, entropy(ids.bincount()), "this text", seen=None)
    notes = [sizes.caveat(), unknown_caveat(result["unk_rate"])]
    notes.append(f"{leak.code}\n{leak.message}" if leak else None)
    return result | {"notes": list(filter(None, notes))}, score


def _compare(better: Result, worse: Result) -> str:
    (first, first_score), (second, second_score) = better, worse
    if "bits_per_byte" not in second:
        return "not ranked, since it has no bits per byte."
    gap = second["bits_per_byte"] - first["bits_per_byte"]
    noise = 2 * gap_stderr(first_score, second_score) / math.log(2)
    behind = f"{gap:.4f} bits per byte behind {first['model']}"
    if math.isnan(noise):
        return f"{behind}, on too few windows to tell that from noise."
    verdict = "within the noise" if gap <= noise else "beyond the noise"
    return f"{behind}, which is {verdict} (two standard errors are {noise:.4f})."
