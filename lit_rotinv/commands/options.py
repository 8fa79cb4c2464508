"""Options that several commands share."""

import argparse

from lit_rotinv.training.arguments import allow_local_imports


def add_network_option(parser: argparse.ArgumentParser) -> None:
    """Add `--network`, the class path of a user's model."""

    def parse_class_path(class_path: str) -> str:
        allow_local_imports()
        return class_path

    parser.add_argument("--network", type=parse_class_path, help="the class path of your own model")


def add_device_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device", help="cpu, cuda, cuda:1, mps, ...; default: a GPU if there is one"
    )
