"""`rotinv test`."""

import argparse
from pathlib import Path

from lit_rotinv.commands.options import add_network_option
from lit_rotinv.hardware import configure_malloc
from lit_rotinv.io.atomic import write_json
from lit_rotinv.reports.score_table import format_scores
from lit_rotinv.training.stored_run import evaluate_run


def run(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    parser.epilog = (
        "Options of fit follow the run, such as --data.root OTHER or --model.sweep_size 0."
    )
    parser.add_argument("run", type=Path, help="a run directory, which is not modified")
    parser.add_argument("--out", type=Path, help="also write the scores to this JSON file")
    add_network_option(parser)
    options, overrides = parser.parse_known_args(arguments)
    configure_malloc()
    name, scores = evaluate_run(options.run, overrides, options.network)
    if scores:
        print(format_scores(name, scores))
        if options.out:
            write_json(options.out, scores)
