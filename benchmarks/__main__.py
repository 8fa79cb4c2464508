"""Prints one table of speed ratios. Run it on an idle machine."""

import argparse
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from benchmarks import (
    groups,
    layers,
    networks,
    plain_lightning,
    prediction,
    time_to_score,
    training,
)
from benchmarks.timing import DEVICE, Row
from lit_rotinv.hardware import configure_malloc, describe_machine
from lit_rotinv.reports.cells import format_rows_as_markdown

PARTS: dict[str, Callable[[argparse.Namespace], Iterator[Row]]] = {
    "convolutions": lambda _: layers.benchmark_convolutions(),
    "sift": lambda _: layers.benchmark_sift(),
    "scene": lambda options: networks.benchmark_scene(options.scene_size),
    "canonical": lambda _: networks.benchmark_canonical(),
    "group_step": lambda _: groups.benchmark_record_step(),
    "preset_steps": lambda options: groups.benchmark_preset_steps(options.baseline),
    "fit": lambda options: training.benchmark_fit(options.fit_steps, options.fit_rounds),
    "lightning": lambda options: plain_lightning.benchmark_plain_lightning(
        options.fit_steps, options.fit_rounds
    ),
    "prediction": prediction.benchmark_prediction,
    "time_to_score": time_to_score.benchmark_time_to_score,
}


def _parse_path(text: str) -> Path:
    if not Path(text).exists():
        raise argparse.ArgumentTypeError(f"{text} does not exist")
    return Path(text).resolve()


def _parse_count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be >= 1, got {text}")
    return int(text)


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, help="default: all")
    for name, description in {
        "baseline": "an earlier checkout, for preset_steps and the stored run's prediction",
        "data_dir": "the `laptop` profile's data, for time_to_score",
        "scene": "an 8-bit RGB GeoTIFF for prediction; default: a generated one",
        "fpn_run": "a trained fpn_fast run; default: random weights",
        "unet_run": "a unet_pretrained run of the baseline; default: it trains one step",
        "classifier_run": "a trained resnet_invariant run on RGB; default: random weights",
    }.items():
        parser.add_argument(f"--{name}", type=_parse_path, help=description)
    for name, default, description in (
        ("scene_size", 2048, "the side of a generated scene"),
        ("tile_size", 512, "the tile size that the generated fpn_fast run stores"),
        ("image_count", 1000, "the number of images to classify"),
        ("image_size", 64, "their side"),
        ("prediction_rounds", 1, "the number of timings of each prediction"),
        ("peer_steps", 1500, "the number of torchgeo's training steps"),
        ("fit_steps", 100, "the number of timed training steps"),
        ("fit_rounds", 2, "the number of timings of each fit"),
    ):
        parser.add_argument(
            f"--{name}", type=_parse_count, default=default, help=f"{description} ({default})"
        )
    options = parser.parse_args()
    if not options.baseline and (options.unet_run or "preset_steps" in (options.only or [])):
        parser.error("preset_steps and --unet_run require --baseline")
    if options.baseline and not (options.baseline / "lit_rotinv" / "__init__.py").is_file():
        parser.error(f"--baseline must be a checkout of lit-rotinv, got {options.baseline}")
    if not options.data_dir and "time_to_score" in (options.only or []):
        parser.error("time_to_score requires --data_dir")
    requirements = {"preset_steps": options.baseline, "time_to_score": options.data_dir}
    options.only = options.only or [name for name in PARTS if requirements.get(name, True)]
    return options


def main() -> None:
    options = _parse_options()
    configure_malloc()
    torch.manual_seed(0)
    rows = []
    for name in options.only:
        for row in PARTS[name](options):
            print(*row.values(), sep=" | ", file=sys.stderr)
            rows.append({title: cell for title, cell in row.items() if cell})
    print(f"{describe_machine(DEVICE)}, torch {torch.__version__}\n")
    print(format_rows_as_markdown(rows))


if __name__ == "__main__":
    main()
