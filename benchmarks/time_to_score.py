"""The time from the command to a validation mIoU, against torchgeo's segmentation task."""

import argparse
import json
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.prediction import CHECKOUT
from benchmarks.prediction_inputs import run_python
from benchmarks.timing import Row, make_row

# Trains with defaults, and prints the time and the score of each validation.
FIT_COMMAND = """
import gc, json, sys, time
gc.disable()
import lightning.pytorch, lit_rotinv, lit_rotinv.training.api
gc.freeze()
gc.enable()
class Recorder(lightning.pytorch.Callback):
    def on_validation_end(self, trainer, task):
        curve.append((time.time(), task.scores["val/miou"]))
curve = []
preset, overrides = json.loads(sys.argv[1])
overrides |= {"trainer.callbacks": [Recorder()], "model.sweep_size": 0}
lit_rotinv.fit("fpn_fast", preset, run_dir="run", overrides=overrides)
print(json.dumps(curve))
"""


def _list_data_sets(data_directory: Path) -> dict[str, tuple[str, dict[str, object]]]:
    """Return the data preset and the settings of the `laptop` profile's two data sets."""
    banepa = data_directory / "oam-banepa"
    return {
        "deepglobe": ("deepglobe", {
            "data.root": str(data_directory / "deepglobe"), "data.max_side": 256,
            "data.test_fraction": 0.25, "data.val_fraction": 0.0833,
        }),
        "oam-banepa": ("geo", {
            "data.images": str(banepa / "ortho.tif"),
            "data.labels": str(banepa / "buildings.geojson"),
        }),
    }  # fmt: skip


def _measure_curve(directory: Path, *arguments: object) -> list[tuple[float, float]]:
    start_time = time.time()
    output = run_python(CHECKOUT, directory, *arguments)
    return [(end - start_time, score) for end, score in json.loads(output.splitlines()[-1])]


def benchmark_time_to_score(options: argparse.Namespace) -> Iterator[Row]:
    """Train `fpn_fast` and then the peer on the same split, each in a new process."""
    for name, (preset, overrides) in _list_data_sets(options.data_dir).items():
        if not (options.data_dir / name).is_dir():
            yield {"Work": f"{name} is not in {options.data_dir}"}
            continue
        with tempfile.TemporaryDirectory() as scratch:
            directory = Path(scratch)
            curve = _measure_curve(directory, "-c", FIT_COMMAND, json.dumps([preset, overrides]))
            arguments = ("-m", "benchmarks.torchgeo_training", "run", options.peer_steps)
            peer_seconds, peer_score = _measure_curve(directory, *arguments)[-1]
        title = f"fpn_fast on {name}, to the peer's final {100 * peer_score:.1f} mIoU"
        if times := [seconds for seconds, score in curve if score >= peer_score]:
            yield make_row(title, times[:1], [peer_seconds])
        else:
            best_seconds, best_score = max(curve, key=lambda point: point[1])
            yield {
                "Work": f"{title}: not reached; its best is {100 * best_score:.1f}",
                "Ours ms": f"{1000 * best_seconds:.1f}",
                "Peer ms": f"{1000 * peer_seconds:.1f}",
            }
