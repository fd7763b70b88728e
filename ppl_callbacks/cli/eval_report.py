"""What `eval` prints: each model's figures, its notes, and the ranking of several."""

from __future__ import annotations

import math
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from ppl_callbacks.alarms.rules import collapse
from ppl_callbacks.cli.output import file_names, one_or_list, table, to_json
from ppl_callbacks.sequences import SequenceTotals
from ppl_callbacks.text.scoring import TOKENS, Scorer
from ppl_callbacks.text.sizes import unknown_caveat
from ppl_callbacks.text.stretches import RunningTotals, gap_stderr
from ppl_callbacks.totals import entropy, figures

COLUMNS = {
    "window": "d", "stride": "d", "tokens": ",d", "ppl": ",.3f", "nll": ".4f", "nll_stderr": ".4f",
    "bits_per_byte": ".4f", "bits_per_char": ".4f",
}  # fmt: skip
MAX_FILE_ROWS = 30  # about a screen; the JSON has every file


class Result(NamedTuple):
    """A model's figures under their JSON keys, and what is needed to rank it."""

    figures: dict[str, Any]
    running: RunningTotals


def summarise(scorer: Scorer, paths: list[Path]) -> Result:
    model, sums = scorer.model, scorer.sums_by_file.sum(0)
    result: dict[str, Any] = {
        "model": model.name,
        "tokenizer": scorer.sizes.name,
        "text": one_or_list(paths),
        "documents": scorer.documents,
        "window": scorer.windowing.window,
        "stride": scorer.windowing.stride,
        "bos": scorer.windowing.bos is not None,
        "dtype": str(model.dtype).removeprefix("torch."),
        "device": str(model.device),
        "vocab_size": model.vocab_size,
    }
    result |= _figures(sums, model.vocab_size)
    if len(paths) > 1:
        by_file = zip(paths, scorer.sums_by_file, strict=True)
        result["files"] = {str(path): _figures(row, model.vocab_size) for path, row in by_file}

    notes = [scorer.sizes.caveat(), unknown_caveat(result["unk_rate"])]
    if scorer.skipped:
        notes.append(
            f"left out {scorer.skipped:,} of {scorer.skipped + scorer.documents:,} documents, "
            "for being empty or too short to have a token to predict."
        )
    totals = SequenceTotals.of(sums).totals
    if leak := collapse(totals, entropy(scorer.token_counts), "this text", seen=None):
        notes.append(f"{leak.code}\n{leak.message}")
    return Result(result | {"notes": list(filter(None, notes))}, scorer.running)


def report(results: list[Result], paths: list[Path], as_json: bool) -> str:
    """The models, best first by bits per byte."""
    results = sorted(results, key=lambda result: result.figures.get("bits_per_byte", math.inf))
    for better, worse in pairwise(results):
        worse.figures["notes"].append(_gap_note(better, worse))
        if worse.figures["bos"] != better.figures["bos"] and worse.figures["documents"] > 1:
            worse.figures["notes"].append(
                f"of this model and {better.figures['model']}, only one has a BOS token and scores "
                "each document's first token. Use --add-bos to treat them alike."
            )
    models = [result.figures for result in results]
    if as_json:
        return to_json(models if len(models) > 1 else models[0])

    rows, notes = [["model", *COLUMNS]], []
    for model in models:
        rows.append(_row(model["model"], model))
        if len(paths) <= MAX_FILE_ROWS:
            rows += [_row(f"  {name}", file) for name, file in model.get("files", {}).items()]
        notes += [f"{model['model']}: {note}" for note in model["notes"]]
        if model["tokenizer"] != model["model"]:
            notes.append(f"{model['model']}: used the tokenizer of {model['tokenizer']}.")
        if "scores_file" in model:
            notes.append(f"{model['model']}: saved its scores in {model['scores_file']}")
    documents = max(model["documents"] for model in models)
    count = f" ({documents:,} documents, each scored on its own)" if documents > 1 else ""
    return "\n\n".join([f"text: {file_names(paths)}{count}", table(rows), *notes])


def _figures(sums: Tensor, vocab_size: int) -> dict[str, float]:
    if not sums[TOKENS]:
        return {"tokens": 0}
    sequences = SequenceTotals.of(sums)
    error = {} if math.isnan(sequences.nll_stderr) else {"nll_stderr": sequences.nll_stderr}
    return figures(sequences.totals, vocab_size, sequences.text) | error


def _row(name: str, values: dict[str, Any]) -> list[str]:
    return [name, *(format(values[k], form) if k in values else "-" for k, form in COLUMNS.items())]


def _gap_note(better: Result, worse: Result) -> str:
    if "bits_per_byte" not in worse.figures:
        return "not ranked, because models are ranked by bits per byte and it has none."
    gap = worse.figures["bits_per_byte"] - better.figures["bits_per_byte"]
    noise = 2 * gap_stderr(better.running, worse.running) / math.log(2)
    behind = f"{gap:.4f} bits per byte worse than {better.figures['model']}"
    if math.isnan(noise):
        return f"{behind}, but the text is too short to tell that from noise."
    verdict = "within the noise" if gap <= noise else "beyond the noise"
    return f"{behind}, which is {verdict} (two standard errors are {noise:.4f})."
