"""The options for input files, which `eval` and `baseline` share."""

from __future__ import annotations

import argparse
from pathlib import Path

from ppl_callbacks.text.files import DEFAULT_FIELD


def add_files(parser: argparse.ArgumentParser, flag: str, purpose: str) -> None:
    parser.add_argument(
        flag, type=Path, required=True, nargs="+", action="extend", metavar="FILE",
        help=f"{purpose}: UTF-8 text or JSON Lines, plain or .gz",
    )  # fmt: skip


def add_field(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--field", default=DEFAULT_FIELD, metavar="NAME",
        help="the JSON Lines field that holds each document (default: %(default)s)",
    )  # fmt: skip
