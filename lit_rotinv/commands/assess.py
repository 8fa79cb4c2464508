"""`rotinv assess`."""

import argparse
from pathlib import Path

from lit_rotinv.evaluation.assessment import assess


def run(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    add = parser.add_argument
    add("map", type=Path, help="a raster of class values")
    add("reference", help="polygons or points (FILE or FILE:LAYER), or a label raster")
    add("--out", type=Path, help="the directory for metrics.json and the confusion matrix")
    add("--label_field", help="the attribute that holds each feature's class")
    add(
        "--aoi",
        metavar="FILE",
        help="compare only this ground; RUN/split.gpkg selects the test ground",
    )
    add(
        "--outside",
        choices=("auto", "background", "unlabelled"),
        default="auto",
        help="the ground outside the polygons",
    )
    add("--classes", type=Path, help="a class table, for a map without class names")
    add("--ignore", nargs="+", help="reference classes to leave out")
    print(assess(**vars(parser.parse_args(arguments))))
