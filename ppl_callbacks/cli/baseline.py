"""Give the perplexity of uniform, unigram and bigram models on held-out text."""

from __future__ import annotations

import argparse
import math
from typing import Any

from ppl_callbacks.cli.options import add_field, add_files
from ppl_callbacks.cli.output import file_names, one_or_list, table, to_json
from ppl_callbacks.text.corpus import Corpora, Corpus, by_chars, by_tokenizer, by_words
from ppl_callbacks.text.files import read_documents
from ppl_callbacks.text.hub import load_tokenizer
from ppl_callbacks.text.ngrams import DEFAULT_K, DEFAULT_LAMBDA, KINDS, Kind, NGramModel
from ppl_callbacks.text.sizes import UNKNOWN_TRACE
from ppl_callbacks.totals import Totals, figures

MAX_BYTES = 100 << 20  # counting takes about 100 bytes of memory a token


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_files(parser, "--train", "files to count tokens in")
    add_files(parser, "--text", "held-out files to score")
    add_field(parser)
    parser.add_argument(
        "--tokenizer", default="words",
        help="words (default), chars, or the name or folder of a transformers tokenizer",
    )  # fmt: skip
    parser.add_argument(
        "--k", type=float, default=DEFAULT_K,
        help="smoothing, added to every count (default: %(default)s)",
    )  # fmt: skip
    parser.add_argument(
        "--lambda", type=float, default=DEFAULT_LAMBDA, dest="lam", metavar="WEIGHT",
        help="the bigram's weight in the interpolated model (default: %(default)s)",
    )  # fmt: skip


def run(args: argparse.Namespace) -> str:
    corpora = _read(args)
    model = NGramModel(corpora.train.ids, corpora.vocab_size, args.k, args.lam)
    texts = {"train": corpora.train, "held_out": corpora.held_out}
    results = {
        kind: {name: _score(model, kind, corpus) for name, corpus in texts.items()}
        for kind in KINDS
    }
    held_out = results["uniform"]["held_out"]
    notes = [corpora.caveat] if corpora.caveat else []
    notes += [
        f"{kind}: {count:,} held-out tokens have probability zero, so its perplexity is inf. "
        "Use --k above 0."
        for kind in KINDS
        if (count := results[kind]["held_out"]["zero_probability"])
    ]
    if corpora.unknown_id is not None and held_out["unk_rate"] > UNKNOWN_TRACE:
        notes.append(_unknown_note(model, corpora.unknown_id, held_out["unk_rate"]))
    if args.json:
        files = {"train": one_or_list(args.train), "text": one_or_list(args.text)}
        settings = {"tokenizer": args.tokenizer, "vocab_size": corpora.vocab_size}
        settings |= {"k": args.k, "lambda": args.lam}
        return to_json(files | settings | {"models": results, "notes": notes})

    rows = [["model", "train ppl", "held-out ppl", "held-out bits/char"]]
    for kind, result in results.items():
        bits = result["held_out"].get("bits_per_char")
        perplexities = [f"{scores['ppl']:,.2f}" for scores in result.values()]
        rows.append([kind, *perplexities, "-" if bits is None else f"{bits:.3f}"])
    heading = (
        f"train      {file_names(args.train)}: {corpora.train.tokens:,} tokens\n"
        f"held-out   {file_names(args.text)}: {held_out['tokens']:,} tokens scored, "
        f"{held_out['unk_rate']:.2%} unknown\n"
        f"tokenizer  {args.tokenizer}, with a vocabulary of {corpora.vocab_size:,}\n"
        f"smoothing  k = {args.k:g}, lambda = {args.lam:g}"
    )
    return "\n\n".join([heading, table(rows), *notes])


def _read(args: argparse.Namespace) -> Corpora:
    files = (args.train, args.text)
    train, held_out = (read_documents(paths, args.field, MAX_BYTES) for paths in files)
    if args.tokenizer == "words":
        corpora = by_words(train, held_out)
    elif args.tokenizer == "chars":
        corpora = by_chars(train, held_out)
    else:
        corpora = by_tokenizer(train, held_out, load_tokenizer(args.tokenizer))
    for paths, corpus in zip(files, (corpora.train, corpora.held_out), strict=True):
        if not corpus.scored_tokens:
            raise ValueError(
                f"No document in {file_names(paths)} has two or more tokens. Give a longer text."
            )
    return corpora


def _score(model: NGramModel, kind: Kind, corpus: Corpus) -> dict[str, Any]:
    nats = model.nats(corpus.ids, kind).index_fill_(0, corpus.first_tokens, 0)
    scores = figures(Totals(nats.sum().item(), corpus.scored_tokens), model.vocab_size, corpus.size)
    return scores | {"zero_probability": int(nats.isinf().count_nonzero())}


def _unknown_note(model: NGramModel, unknown_id: int, rate: float) -> str:
    """Say whether unknown tokens help or hurt, which depends on how often training met them."""
    bits = model.nats([unknown_id] * 2, "unigram").item() / math.log(2)
    uniform_bits = math.log2(model.vocab_size)
    cost = f"{bits:.1f} bits each under the unigram, against {uniform_bits:.1f} for a uniform guess"
    effect = (
        f"It is rare or absent in the training text, so they cost {cost}, and raise the "
        "perplexity. A larger --k or more training text softens this."
        if bits > uniform_bits
        else f"It is common in the training text, so they cost only {cost}, and the models look "
        "better than they are."
    )
    return (
        f"{rate:.1%} of the held-out tokens are outside the vocabulary, and are scored as one "
        f"unknown token. {effect} Compare only results with the same share of unknown tokens."
    )
