"""`rotinv restore`."""

import argparse

from lit_rotinv.tracking.snapshot import restore_snapshot


def run(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    parser.parse_args(arguments)
    print(f"Added {restore_snapshot()} run(s). `mlflow ui` shows them.")
