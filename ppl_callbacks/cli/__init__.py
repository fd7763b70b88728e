"""The `ppl-callbacks` command."""

from __future__ import annotations

import argparse
import sys

from ppl_callbacks.cli import baseline, compare, evaluate


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="ppl-callbacks", description="Exact perplexity of a text."
    )
    commands = parser.add_subparsers(required=True)
    for name, module in (("eval", evaluate), ("baseline", baseline), ("compare", compare)):
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.add_argument("--json", action="store_true", help="print JSON, not a table")
        command.set_defaults(run=module.run)
    args = parser.parse_args(argv)
    try:
        print(args.run(args))
    except (ValueError, OSError, ImportError) as error:
        print(f"ppl-callbacks: {error}", file=sys.stderr)
        return 1
    return 0
