"""Print the version, the instruction set in use and the number of threads."""

import argparse

import fastconv


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """There are no options."""


def run(arguments: argparse.Namespace) -> None:
    fastconv.show_config()
