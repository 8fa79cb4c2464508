"""`rotinv predict`, from files to files, against ttach and against an earlier checkout."""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from unittest.mock import patch

import rasterio
from torch import nn

import lit_rotinv
from benchmarks import prediction_baselines as baselines
from benchmarks import prediction_inputs as inputs
from benchmarks.timing import Row, Workload, make_row, measure_seconds
from lit_rotinv.hardware import configure_malloc
from lit_rotinv.inference.tiler import OVERLAP
from lit_rotinv.models.checkpoint import NormalizedModel
from lit_rotinv.nn.symmetrize import Symmetrized

CHECKOUT = Path(__file__).resolve().parent.parent
# Runs the command line of a checkout, and prints the seconds that it took after the imports.
TIMED_COMMAND = """
import gc, sys, time
gc.disable()
import lit_rotinv.cli, lit_rotinv.commands.predict, segmentation_models_pytorch
gc.freeze()
gc.enable()
start_time = time.perf_counter()
status = lit_rotinv.cli.main(sys.argv[1:])
print(time.perf_counter() - start_time)
sys.exit(status)
"""

# Runs a baseline once, and returns its seconds against our whole process and our warm call.
BaselineTimer = Callable[[], tuple[float, float]]


def benchmark_prediction(options: argparse.Namespace) -> Iterator[Row]:
    """Time each prediction to its last written file, as a whole process and as a warm call."""
    parts = [_benchmark_fpn, _benchmark_stored_run, _benchmark_classifier]
    if not options.baseline:
        parts.remove(_benchmark_stored_run)
        print("The stored run's rows are skipped, because they need --baseline.", file=sys.stderr)
    context = multiprocessing.get_context("spawn")
    # A new process with an empty cache, so that each first call includes the ONNX conversion.
    with (
        tempfile.TemporaryDirectory() as name,
        patch.dict(os.environ, XDG_CACHE_HOME=str(Path(name, "cache"))),
        ProcessPoolExecutor(1, context, configure_malloc) as executor,
    ):
        directory = Path(name)
        scene = options.scene or inputs.write_scene(directory / "scene.tif", options.scene_size)
        for part in parts:
            yield from executor.submit(part, options, directory, scene).result()


def _list_predict_arguments(run: Path, source: Path, directory: Path) -> list[object]:
    # With --any_scale all implementations label the same number of pixels.
    return ["predict", run, source, "--any_scale", "--out", tempfile.mkdtemp(dir=directory)]


def _compare_prediction(
    title: str,
    run: Path,
    source: Path,
    directory: Path,
    timers: dict[str, BaselineTimer],
    round_count: int,
) -> list[Row]:
    """Time our process, our warm call and each of `timers` in turn."""
    model = lit_rotinv.load(run)

    def run_function() -> None:
        result = lit_rotinv.predict(model, source, tempfile.mkdtemp(dir=directory), any_scale=True)
        if result.failures:
            raise RuntimeError("\n".join(result.failures))

    def run_process() -> None:
        arguments = _list_predict_arguments(run, source, directory)
        inputs.run_python(CHECKOUT, directory, "-m", "lit_rotinv", *arguments)

    first_seconds = measure_seconds(run_function)
    rows = [{"Work": f"{title}, first call", "Ours ms": f"{1000 * first_seconds:.1f}"}]
    candidate_times = []
    baseline_times: dict[str, list[tuple[float, float]]] = {name: [] for name in timers}
    for _ in range(round_count):
        candidate_times.append((measure_seconds(run_process), measure_seconds(run_function)))
        for name, timer in timers.items():
            baseline_times[name].append(timer())
    for name, times in baseline_times.items():
        for index, scope in enumerate(("whole process", "warm call")):
            seconds = ([pair[index] for pair in pairs] for pairs in (candidate_times, times))
            rows.append(make_row(f"{title}, {scope}, against {name}", next(seconds), next(seconds)))
    return rows


def _measure_in_process(workload: Workload) -> tuple[float, float]:
    seconds = measure_seconds(workload)
    return seconds, seconds


def _get_inner_network(model: NormalizedModel) -> nn.Module:
    if not isinstance(model.network, Symmetrized):
        raise ValueError(f"the run's model must be wrapped in symmetrize, got {model.name}")
    return model.network.module


def _benchmark_fpn(options: argparse.Namespace, directory: Path, scene: Path) -> list[Row]:
    import segmentation_models_pytorch as smp

    run = options.fpn_run or inputs.write_random_run(
        directory / "fpn", "fpn_fast", tile_size=options.tile_size, tile_overlap=OVERLAP
    )
    model = lit_rotinv.load(run)
    band_count = len(model.mean)
    unet = smp.Unet(
        "resnet18", encoder_weights=None, in_channels=band_count, classes=len(model.data.classes)
    )
    batches = baselines.read_tile_batches(scene, band_count)
    timers: dict[str, BaselineTimer] = {}
    for name, network in (("smp's U-Net", unet), ("its own network", _get_inner_network(model))):
        dtype_name, workload = baselines.make_ttach_workload(network, batches, True)
        timers[f"{name} under ttach, {dtype_name}"] = partial(_measure_in_process, workload)
    title = f"{model.name}, {_format_scene_size(scene)}"
    return _compare_prediction(title, run, scene, directory, timers, options.prediction_rounds)


def _benchmark_stored_run(options: argparse.Namespace, directory: Path, scene: Path) -> list[Row]:
    run = options.unet_run or inputs.train_baseline_run(options.baseline, directory)
    warm_times: list[float] = []

    def measure_baseline() -> tuple[float, float]:
        arguments = _list_predict_arguments(run, scene, directory)
        start_time = time.perf_counter()
        output = inputs.run_python(options.baseline, directory, "-c", TIMED_COMMAND, *arguments)
        warm_times.append(float(output.split()[-1]))
        return time.perf_counter() - start_time, warm_times[-1]

    def predict_in_large_tiles() -> None:
        lit_rotinv.predict(run, scene, tempfile.mkdtemp(dir=directory), any_scale=True, tile=512)

    title = f"stored unet_pretrained, {_format_scene_size(scene)}"
    timers: dict[str, BaselineTimer] = {"the baseline checkout": measure_baseline}
    rows = _compare_prediction(title, run, scene, directory, timers, options.prediction_rounds)
    seconds = [measure_seconds(predict_in_large_tiles) for _ in warm_times]
    return [*rows, make_row(f"{title}, the same warm call with --tile 512", seconds, warm_times)]


def _benchmark_classifier(options: argparse.Namespace, directory: Path, _: Path) -> list[Row]:
    size = options.image_size
    run = options.classifier_run or inputs.write_random_run(
        directory / "classifier", "resnet_invariant", image_size=size, source_size=size
    )
    model = lit_rotinv.load(run)
    source = directory / "images"
    paths = inputs.write_images(source, options.image_count, size)
    loader = baselines.create_image_loader(paths, model.data)
    dtype_name, workload = baselines.make_ttach_workload(_get_inner_network(model), loader, False)
    timers: dict[str, BaselineTimer] = {
        f"timm under ttach, {dtype_name}": partial(_measure_in_process, workload)
    }
    title = f"{model.name}, {len(paths)} images of {size}²"
    return _compare_prediction(title, run, source, directory, timers, options.prediction_rounds)


def _format_scene_size(scene: Path) -> str:
    with rasterio.open(scene) as file:
        return f"{file.height}×{file.width}"
