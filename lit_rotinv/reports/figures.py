"""All figures of one data set, as far as its models and data can be loaded."""

import logging
from collections.abc import Iterator

from matplotlib.figure import Figure

from lit_rotinv.datasets.info import DataInfo
from lit_rotinv.errors import InputError
from lit_rotinv.models.checkpoint import NormalizedModel, load_model
from lit_rotinv.models.registry import MODELS
from lit_rotinv.reports.charts import generate_charts, generate_confusion_figures
from lit_rotinv.reports.filters import list_spatial_layers, plot_learned_kernels
from lit_rotinv.reports.results import Result, select_common_train_size
from lit_rotinv.reports.samples import (
    MIN_POSITION_SCENES,
    generate_sample_figures,
    plot_class_positions,
)
from lit_rotinv.training.data import BaseDataModule
from lit_rotinv.training.stored_run import load_run

log = logging.getLogger(__name__)
GEO_CLASS_NAME = "GeoData"


def generate_figures(results: list[Result]) -> Iterator[tuple[str, Figure]]:
    """Yield each figure with its file name. Those that cannot be made are logged and skipped."""
    yield from generate_charts(results)
    loaded = _load_models(results)
    models = {model.name: model for model in loaded.values()}
    if with_kernels := {name: m for name, m in models.items() if list_spatial_layers(m)}:
        yield "learned_kernels", plot_learned_kernels(with_kernels)
    if loaded:
        reference = select_common_train_size(list(loaded))[0]
        try:
            data = _load_data(reference)
        except (InputError, OSError) as error:
            log.info("The figures that show %s data are left out: %s", reference.data.name, error)
        else:
            compatible = {
                n: m for n, m in models.items() if _has_same_input(m.data, reference.data)
            }
            yield from generate_sample_figures(compatible, data)
            # The scenes of geo data are blocks of an arbitrary grid, where position means nothing.
            is_geo = reference.settings["data.class_path"] == GEO_CLASS_NAME
            has_scenes = data.info.is_segmentation and not is_geo
            if has_scenes and reference.train_size >= MIN_POSITION_SCENES:
                yield "class_positions", plot_class_positions(data)
    yield from generate_confusion_figures(results)


def _load_models(results: list[Result]) -> dict[Result, NormalizedModel]:
    """Load each bundled model once: on the most data, and with the fewest changed options."""
    ordered = sorted(results, key=lambda r: (r.train_size, -len(r.settings), -len(r.label)))
    by_name = {result.model_name: result for result in ordered if result.first_run_path.is_dir()}
    models = {}
    for name, spec in MODELS.items():
        if spec.module_name and (result := by_name.pop(name, None)):
            try:
                models[result] = load_model(result.first_run_path)
            except InputError as error:
                log.info("The figures that need the weights of %s are left out: %s", name, error)
    for name in by_name:
        log.info("The figures that need the user-defined model %s are left out.", name)
    return models


def _load_data(result: Result) -> BaseDataModule:
    data = load_run(result.first_run_path, [], test_only=False).datamodule
    if not isinstance(data, BaseDataModule) or data.info.fingerprint != result.data.fingerprint:
        raise InputError("the data have changed since training")
    return data


def _has_same_input(first: DataInfo, second: DataInfo) -> bool:
    fields = ("bands", "image_size", "scale", "dtype")
    is_same = all(getattr(first, name) == getattr(second, name) for name in fields)
    return is_same and len(first.mean) == len(second.mean)
