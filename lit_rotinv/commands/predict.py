"""`rotinv predict`."""

import argparse
import sys
from pathlib import Path

from lit_rotinv.commands.options import add_device_option, add_network_option
from lit_rotinv.errors import InputError
from lit_rotinv.hardware import configure_malloc
from lit_rotinv.inference.prediction import predict
from lit_rotinv.tracking.loading import load


def run(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    add = parser.add_argument
    add("run", help="a run directory, or an MLflow runs:/ or models:/ URI")
    add("inputs", type=Path, nargs="+", help="images, directories or glob patterns")
    add("--out", type=Path, required=True, help="the output directory")
    add("--polygons", action="store_true", help="also write each map as a GeoPackage")
    add("--probabilities", action="store_true", help="also write every class's probability")
    add("--confidence", action="store_true", help="also write the winning class's probability")
    add("--sieve", type=int, metavar="PIXELS", help="merge smaller regions into their neighbors")
    add("--aoi", metavar="FILE", help="map only the ground inside these polygons")
    add("--overwrite", action="store_true", help="replace earlier results")
    add("--bands", nargs="+", help="band numbers from 1, or names, in the training order")
    add(
        "--stack_bands",
        action=argparse.BooleanOptionalAction,
        help="each file is one band; default: as in training",
    )
    add("--nodata", type=float, help="a fill value that the files do not tag; nan if there is none")
    add("--offset", type=float, help="added to the values of files without scale or offset tags")
    add("--any_scale", action="store_true", help="disregard the files' pixel size")
    add("--any_values", action="store_true", help="disregard the value range")
    add("--tile", type=int, help="the tile size; default: the run's")
    add("--precision", choices=("auto", "32", "bf16", "16"), default="auto")
    add_device_option(parser)
    add_network_option(parser)
    options = vars(parser.parse_args(arguments))
    configure_malloc()
    result = predict(load(options.pop("run"), options.pop("network")), **options)
    if result.skipped:
        print(f"{len(result.skipped)} map(s) in {options['out']} are up to date")
    if result.written:
        print(f"Wrote {len(result.written)} file(s) to {options['out']}")
    if result.failures:
        print("\n".join(result.failures), file=sys.stderr)
        raise InputError(f"{len(result.failures)} input(s) could not be labelled")
