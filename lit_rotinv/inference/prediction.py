"""Labelling files and directories with a trained run."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import nn

from lit_rotinv.datasets.formats import RunReader
from lit_rotinv.errors import InputError, check_range
from lit_rotinv.hardware import resolve_device
from lit_rotinv.inference.engine import Precision, create_engine
from lit_rotinv.inference.inputs import list_inputs
from lit_rotinv.inference.jobs import JobRunner, Predictions
from lit_rotinv.inference.map_files import MapOptions
from lit_rotinv.inference.onnx_runtime import compute_model_digest
from lit_rotinv.inference.tiler import Tiler
from lit_rotinv.io.digests import compute_digest, get_file_stamp
from lit_rotinv.io.raster import Bands
from lit_rotinv.io.vector import read_layer
from lit_rotinv.models.checkpoint import NormalizedModel, load_model


def predict(
    run: str | Path | NormalizedModel,
    inputs: str | Path | Sequence[str | Path],
    out: str | Path,
    *,
    confidence: bool = False,
    probabilities: bool = False,
    polygons: bool = False,
    sieve: int | None = None,
    aoi: str | Path | None = None,
    overwrite: bool = False,
    bands: Bands | None = None,
    stack_bands: bool | None = None,
    nodata: float | None = None,
    offset: float | None = None,
    any_scale: bool = False,
    any_values: bool = False,
    tile: int | None = None,
    device: str | torch.device | None = None,
    precision: Precision = "auto",
    network: nn.Module | str | None = None,
) -> Predictions:
    """Write a class map for each image, or for a classifier `predictions.csv`, into `out`.

    Under torchrun or srun, the processes divide the files and the rows of large rasters.

    Args:
        run: A run directory, a checkpoint, or the result of `load`.
        inputs: Files, directories or glob patterns.
        out: The output directory.
        confidence: Also write the winning class's probability in percent.
        probabilities: Also write every class's probability.
        polygons: Also write the map as a GeoPackage.
        sieve: Merge regions of fewer pixels into their largest neighbor.
        aoi: A vector file. Pixels outside its polygons are nodata.
        overwrite: Replace earlier results.
        bands: The bands to use, by number from 1 or by name, in the training order.
        stack_bands: Whether the files are the bands of one image. By default as in training.
        nodata: A fill value that the files do not tag.
        offset: Added to the values of files without scale or offset tags.
        any_scale: Disregard the files' pixel size.
        any_values: Disregard their value range.
        tile: The tile size. By default, the one that the run stores.
        device: By default a GPU if there is one.
        precision: `32`, `bf16` or `16`. `auto` keeps the model exact.
        network: See `load`.

    Returns:
        The results. An invalid file does not stop the others, and is listed in `failures`.

    Raises:
        InputError: The run or an option is invalid.
    """
    check_range("sieve", sieve, 0)
    model = load_model(run, network)
    info = model.data
    tiler = Tiler.from_model(model, tile)
    reader = RunReader(info, bands, nodata, offset, any_values)
    options = MapOptions(confidence, probabilities, polygons, sieve)
    area = read_layer(aoi) if aoi else None
    arguments = [inputs] if isinstance(inputs, str | Path) else inputs
    stack_bands = info.stack_bands if stack_bands is None else stack_bands
    found, failures = list_inputs(arguments, Path(out), stack_bands, info)
    settings = (
        reader.options,
        options,
        tiler,
        any_scale,
        precision,
        area and get_file_stamp(area.path),
        aoi,
    )
    digest = compute_digest(compute_model_digest(model), repr(info), repr(settings))
    runner = JobRunner(model, Path(out), digest, overwrite, Predictions(failures=failures))
    jobs = runner.open_inputs(found, reader, any_scale)
    pixel_count = sum(job.network_size[0] * job.network_size[1] for job in jobs)
    map_jobs = [job for job in jobs if info.is_segmentation or job.patch_counts]
    table_jobs = [job for job in jobs if not info.is_segmentation and not job.patch_counts]
    if table_jobs and not overwrite and runner.table_path.exists():
        raise InputError(
            f"{runner.table_path}: exists already; choose another --out, or pass --overwrite"
        )
    writers = runner.plan_maps(map_jobs, options, area)
    if writers or table_jobs:
        engine = create_engine(model, resolve_device(device), pixel_count, precision)
        runner.write_maps(engine, tiler, writers)
        runner.write_table(engine, table_jobs)
    return runner.result
