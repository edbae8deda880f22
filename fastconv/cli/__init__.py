"""The ``fastconv`` command: one subcommand for each module of `fastconv.cli.commands`."""

import argparse
import importlib
import pkgutil
import sys
from collections.abc import Sequence

from fastconv.cli import commands

# What a user can cause and mend. Anything else is a fault of ours, and keeps its traceback.
USER_ERRORS = (ValueError, TypeError, OSError, ImportError, OverflowError, MemoryError)


def build_parser() -> argparse.ArgumentParser:
    """The parser of the command and all its subcommands."""
    parser = argparse.ArgumentParser(prog="fastconv", description="Fast convolutions on the CPU.")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for module in pkgutil.iter_modules(commands.__path__):
        command = importlib.import_module(f"{commands.__name__}.{module.name}")
        subparser = subparsers.add_parser(module.name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line and return its exit status."""
    arguments = build_parser().parse_args(argv)
    try:
        arguments.run(arguments)
    except USER_ERRORS as error:
        message = " ".join(str(error).splitlines()) or type(error).__name__
        print(f"fastconv {arguments.command}: error: {message}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
