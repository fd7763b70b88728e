"""Give the perplexity of causal language models on text files."""

from __future__ import annotations

import argparse
import re
from pathlib import Path

import torch
from tqdm.auto import tqdm

from ppl_callbacks.cli.eval_report import Result, report, summarise
from ppl_callbacks.cli.options import add_field, add_files
from ppl_callbacks.cli.output import file_names
from ppl_callbacks.score_files import save_pass
from ppl_callbacks.text.causal import CausalModel
from ppl_callbacks.text.encode import needed_bos
from ppl_callbacks.text.files import read_documents
from ppl_callbacks.text.scoring import Scorer, Windowing
from ppl_callbacks.text.windows import check_window

MAX_BYTES = 1 << 30
DEFAULT_WINDOW = 2048  # or the model's context, if that is shorter
DTYPES = ("float32", "bfloat16", "float16")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model", required=True, nargs="+", action="extend", metavar="NAME_OR_DIR",
        help="transformers causal models, or folders of PEFT adapters",
    )  # fmt: skip
    add_files(parser, "--text", "files to score")
    add_field(parser)
    parser.add_argument(
        "--window", type=int, metavar="N",
        help=f"tokens the model sees at once (default: its context, at most {DEFAULT_WINDOW})",
    )  # fmt: skip
    parser.add_argument(
        "--stride", type=int, metavar="N",
        help="tokens from one window's start to the next (default: half the window)",
    )  # fmt: skip
    parser.add_argument(
        "--add-bos", action="store_true",
        help="start each window with the BOS token, so that a document's first token is scored "
        "(default: only if the tokenizer adds one)",
    )  # fmt: skip
    parser.add_argument(
        "--batch-size", type=int, metavar="N",
        help="windows in each batch (default: set from their length)",
    )  # fmt: skip
    parser.add_argument(
        "--dtype", choices=DTYPES, default="float32",
        help="the precision of the model's weights (default: %(default)s)",
    )  # fmt: skip
    parser.add_argument("--device", help="such as cpu or cuda:1 (default: a GPU if there is one)")
    parser.add_argument(
        "--save-scores", type=Path, metavar="DIR",
        help="save each window's score in this folder, for the compare command",
    )  # fmt: skip


def run(args: argparse.Namespace) -> str:
    """Check the options, the files and every model, and only then score."""
    if args.window is not None:
        check_window(args.window, args.stride)
    if args.batch_size is not None and args.batch_size < 1:
        raise ValueError(f"--batch-size must be 1 or more, but it is {args.batch_size}.")
    device = _device(args.device)
    text_bytes = _check_files(args.text, args.field)
    if args.save_scores:
        args.save_scores.mkdir(parents=True, exist_ok=True)
    try:
        # One model is in memory at a time. The first is checked as it loads to be scored.
        for name in args.model[1:]:
            _load(name, device, args)
        results = [_evaluate(name, device, text_bytes, args) for name in args.model]
    except torch.OutOfMemoryError:
        raise ValueError(
            f"Ran out of memory on {device}. Try a lower --batch-size or --window, or "
            "--dtype bfloat16."
        ) from None
    return report(results, args.text, args.json)


def _device(name: str | None) -> torch.device:
    if name is None:
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        torch.zeros(1, device=name).item()
    except (RuntimeError, AssertionError, ImportError):  # which one depends on torch's build
        raise ValueError(
            f"torch cannot use the device {name!r} here. Give one such as cpu or cuda:0, or leave "
            "--device out."
        ) from None
    return torch.device(name)


def _check_files(paths: list[Path], field: str) -> int:
    """Read the files through, so that a bad one fails early. Returns the bytes of their text."""
    for path in paths:
        if path.is_fifo():
            raise ValueError(f"{path} is a pipe, and eval reads its input twice. Save it first.")
    documents = read_documents(paths, field, MAX_BYTES)
    return sum(len(piece.encode()) for document in documents for piece in document.pieces)


def _load(
    name: str, device: torch.device, args: argparse.Namespace
) -> tuple[CausalModel, Windowing]:
    model = CausalModel(name, getattr(torch, args.dtype), device)
    window = args.window or int(min(model.context, DEFAULT_WINDOW))
    if window > model.context:
        raise ValueError(
            f"The window ({window}) is above the {model.context} tokens that {name} takes. "
            "Lower --window."
        )
    tokenizer = model.tokenizer
    bos = needed_bos(tokenizer)
    if args.add_bos:
        bos = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        if bos is None:
            raise ValueError(f"{name} has no BOS or EOS token. Leave --add-bos out.")
    if bos is not None:
        model.check_id(bos)
    return model, Windowing(window, check_window(window, args.stride), bos)


def _evaluate(name: str, device: torch.device, text_bytes: int, args: argparse.Namespace) -> Result:
    scorer = Scorer(*_load(name, device, args), len(args.text), bool(args.save_scores))
    # `disable=None` shows the bar on a terminal only.
    with tqdm(
        desc=name, total=text_bytes, unit="B", unit_scale=True, leave=False, disable=None
    ) as bar:
        scorer.score(read_documents(args.text, args.field, MAX_BYTES), args.batch_size, bar.update)
    if not scorer.documents:
        raise ValueError(
            f"No document in {file_names(args.text)} has two or more tokens for {name}. Give a "
            "longer text."
        )
    result = summarise(scorer, args.text)
    if folder := args.save_scores:
        if len(args.model) > 1:
            folder /= re.sub(r"[^\w.-]+", "_", name).strip("._") or "model"
        scores = scorer.sequence_scores([str(path) for path in args.text])
        result.figures["scores_file"] = str(save_pass(folder, scores))
    return result
