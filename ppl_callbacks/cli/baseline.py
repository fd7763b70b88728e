"""Score n-gram baselines on a held-out text."""

from __future__ import annotations

import argparse
from array import array
from itertools import repeat
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ppl_callbacks.cli.output import table, to_json
from ppl_callbacks.text.encode import encode
from ppl_callbacks.text.files import read_pieces
from ppl_callbacks.text.hub import load_tokenizer
from ppl_callbacks.text.ngrams import DEFAULT_K, DEFAULT_LAMBDA, KINDS, NGramModel
from ppl_callbacks.text.sizes import TokenSizes, unknown_caveat
from ppl_callbacks.totals import TextSize, Totals, figures

MAX_BYTES = 100 << 20  # counting takes about 100 bytes a token

Text = tuple[Tensor, TextSize]  # the ids, and the size of all but the first


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--train", type=Path, required=True, help="UTF-8 text to count")
    parser.add_argument("--text", type=Path, required=True, help="held-out UTF-8 text to score")
    parser.add_argument(
        "--tokenizer", default="words", help="words (default), chars, or a transformers tokenizer"
    )
    parser.add_argument("--k", type=float, default=DEFAULT_K, help="added to every count")
    parser.add_argument(
        "--lambda", type=float, default=DEFAULT_LAMBDA, dest="lam", help="the bigram's weight"
    )


def run(args: argparse.Namespace) -> str:
    paths = [args.train, args.text]
    texts = [list(read_pieces(path, MAX_BYTES)) for path in paths]
    if args.tokenizer in ("words", "chars"):
        split = _words if args.tokenizer == "words" else _chars
        vocab_size, (train, held_out), notes = split("".join(texts[0]), "".join(texts[1]))
    else:
        vocab_size, (train, held_out), notes = _tokens(texts, load_tokenizer(args.tokenizer))
    for path, (ids, _) in zip(paths, (train, held_out), strict=True):
        if len(ids) < 2:
            raise ValueError(f"{path} has fewer than two tokens. Give a longer text.")

    model = NGramModel(train[0], vocab_size, args.k, args.lam)
    results: dict[str, dict[str, Any]] = {kind: {} for kind in KINDS}
    for kind in KINDS:
        for name, (ids, size) in (("train", train), ("held_out", held_out)):
            nats = model.nats(ids, kind)
            scores = figures(Totals(nats.sum().item(), len(nats)), vocab_size, size)
            results[kind][name] = scores | {"zero_probability": int(nats.isinf().sum())}
        if impossible := results[kind]["held_out"]["zero_probability"]:
            notes.append(
                f"{kind}: {impossible:,} held-out tokens have probability zero, so its perplexity "
                "is inf. Use --k above 0."
            )
    scored = results["uniform"]["held_out"]
    notes += filter(None, [unknown_caveat(scored["unk_rate"])])
    if args.json:
        about = {"train": str(args.train), "text": str(args.text), "tokenizer": args.tokenizer}
        settings = {"vocab_size": vocab_size, "k": args.k, "lambda": args.lam}
        return to_json(about | settings | {"models": results, "notes": notes})

    rows = [["model", "train ppl", "held-out ppl", "held-out bits/char"]]
    for name, result in results.items():
        bits = result["held_out"].get("bits_per_char")
        perplexities = [f"{scores['ppl']:,.2f}" for scores in result.values()]
        rows.append([name, *perplexities, "-" if bits is None else f"{bits:.3f}"])
    heading = (
        f"train     {args.train}: {len(train[0]):,} tokens\n"
        f"held-out  {args.text}: {scored['tokens']:,} scored, {scored['unk_rate']:.2%} unknown\n"
        f"tokenizer {args.tokenizer}, V = {vocab_size:,}, k = {args.k:g}, lambda = {args.lam:g}"
    )
    return "\n\n".join([heading, table(rows), *notes])


def _words(train: str, held_out: str) -> tuple[int, list[Text], list[str]]:
    """Words are cut at white space, and each is charged for one space."""
    words = [train.split(), held_out.split()]
    index = {word: i for i, word in enumerate(dict.fromkeys(words[0]))}
    unknown = index.setdefault("<unk>", len(index))
    codes = [array("q", map(index.get, text, repeat(unknown))) for text in words]
    ids = [torch.frombuffer(text, dtype=torch.int64) for text in codes]
    scored = [" ".join(["", *text[1:]]) for text in words]
    return len(index), [_sized(*pair, unknown) for pair in zip(ids, scored, strict=True)], []


def _chars(train: str, held_out: str) -> tuple[int, list[Text], list[str]]:
    texts = (train, held_out)
    points = [torch.frombuffer(bytearray(t.encode("utf-32-le")), dtype=torch.int32) for t in texts]
    known = points[0].bincount(minlength=int(points[1].max()) + 1) > 0
    unknown = int(known.sum())
    index = (known.cumsum(0) - 1).where(known, unknown)
    pairs = zip(points, texts, strict=True)
    return unknown + 1, [_sized(index[codes], text[1:], unknown) for codes, text in pairs], []


def _sized(ids: Tensor, scored: str, unknown: int) -> Text:
    return ids, TextSize(len(scored.encode()), len(scored), int((ids[1:] == unknown).sum()))


def _tokens(texts: list[list[str]], tokenizer: Any) -> tuple[int, list[Text], list[str]]:
    sizes = TokenSizes(tokenizer)
    ids = [encode(pieces, tokenizer) for pieces in texts]
    sized = [(t, TextSize(*sizes.measure(t[1:], t[:-1]).sum(0).tolist())) for t in ids]
    return len(tokenizer), sized, list(filter(None, [sizes.caveat()]))
