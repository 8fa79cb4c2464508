"""`rotinv publish`."""

import argparse

from lit_rotinv.tracking.snapshot import SNAPSHOT, publish_snapshot


def run(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    parser.parse_args(arguments)
    print(
        f"{SNAPSHOT}/ holds {publish_snapshot()} run(s). Commit {SNAPSHOT}.dvc, and run `dvc push`."
    )
