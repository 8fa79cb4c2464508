"""`rotinv fit`."""

import argparse
import logging

from lit_rotinv.hardware import configure_malloc
from lit_rotinv.reports.score_table import format_scores
from lit_rotinv.training.config import TrainingConfig
from lit_rotinv.training.fit import is_global_zero, run_training


def run(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    configure_malloc()
    if not is_global_zero():
        for package in ("lit_rotinv", "data_modules"):
            logging.getLogger(package).setLevel(logging.ERROR)
    result = run_training(TrainingConfig(arguments))
    if result.metrics:
        print(
            f"{format_scores(result.model.name, result.metrics)}\n\nRun directory: {result.run_dir}"
        )
