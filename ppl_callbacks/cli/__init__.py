"""The `ppl-callbacks` command."""

from __future__ import annotations

import argparse
import sys

from ppl_callbacks.cli import baseline, compare, evaluate

COMMANDS = {"eval": evaluate, "baseline": baseline, "compare": compare}


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="ppl-callbacks", description="Measure and compare the perplexity of language models."
    )
    commands = parser.add_subparsers(required=True)
    for name, module in COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.add_argument("--json", action="store_true", help="print JSON instead of a table")
        command.set_defaults(run=module.run)
    args = parser.parse_args(argv)
    try:
        print(args.run(args))
    except (ValueError, OSError, ImportError) as error:
        print(f"ppl-callbacks: {_plain(error)}", file=sys.stderr)
        return 1
    return 0


def _plain(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}. Check the path."
    return str(error)
