"""A run's model as ONNX, and as an MLflow model around that."""

import copy
import json
import logging
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lit_rotinv.errors import InputError
from lit_rotinv.inference.onnx_runtime import make_examples, write_onnx
from lit_rotinv.inference.tiler import Tiler
from lit_rotinv.io.atomic import atomic_path
from lit_rotinv.models.checkpoint import NormalizedModel, load_model
from lit_rotinv.nn import fold
from lit_rotinv.nn.symmetrize import Symmetrized

log = logging.getLogger(__name__)


def export(
    run: str | Path | NormalizedModel, out: str | Path, network: nn.Module | str | None = None
) -> Path:
    """Write a model that maps float32 physical values (N, bands, H, W) to logits.

    Args:
        run: A run directory, a checkpoint, or the result of `load`.
        out: A file that ends in .onnx, or a new directory for an MLflow model.
        network: See `load`.

    Returns:
        `out`.

    Raises:
        InputError: The directory exists, or the model cannot be exported faithfully.
    """
    model = copy.deepcopy(load_model(run, network)).cpu().eval()
    output_path = Path(out)
    if output_path.suffix.lower() == ".onnx":
        with atomic_path(output_path) as temporary_path:
            _write_graph(model, temporary_path)
    elif output_path.exists():
        raise InputError(f"{output_path}: exists already; an MLflow model needs a new directory")
    else:
        _write_mlflow_model(model, output_path)
    return output_path


def describe_preprocessing(model: NormalizedModel) -> dict[str, Any]:
    """Return what a caller must do to a raster before the exported graph, and after it."""
    info = model.data
    tiler = Tiler.from_model(model)
    description = {
        "classes": info.classes,
        "class_values": info.mask_values or list(range(len(info.classes))),
        "bands": info.bands or list(range(1, len(info.mean) + 1)),
        "band_names": info.band_names,
        "apply_scale_tags": info.apply_scale_tags,
        "offset": info.offset,
        "nodata": "NaN in every band of a nodata pixel; the graph replaces it with the mean",
        "pixel_size_m": info.pixel_size,
    }
    if not info.is_segmentation:
        return description | {"image_size": info.image_size}
    return description | {
        "scale": info.scale,
        "tile_size": tiler.tile_size,
        "tile_overlap": tiler.overlap or tiler.tile_size // 4,
        "mirror_nodata": info.mirror_nodata,
    }


def make_signature(model: NormalizedModel) -> Any:
    """Return the MLflow signature of a model's images and logits."""
    import numpy as np
    from mlflow.models import ModelSignature
    from mlflow.types import Schema, TensorSpec

    size = model.data.image_size if _is_size_fixed(model) and model.data.image_size else -1
    spatial = (-1, -1) if model.data.is_segmentation else ()
    shapes = {
        "images": (-1, len(model.mean), size, size),
        "logits": (-1, len(model.data.classes), *spatial),
    }
    return ModelSignature(
        *(Schema([TensorSpec(np.dtype("float32"), shape, name)]) for name, shape in shapes.items())
    )


def _is_size_fixed(model: NormalizedModel) -> bool:
    is_users_classifier = not model.spec.module_name and not model.data.is_segmentation
    return model.spec.has_fixed_export_size or is_users_classifier


def _write_graph(model: NormalizedModel, path: Path) -> None:
    if any(isinstance(m, Symmetrized) and m.mode == "canonical" for m in model.modules()):
        raise InputError("mode canonical branches in Python, which ONNX cannot hold; use average")
    is_size_fixed = _is_size_fixed(model)
    mean, std = (
        torch.tensor(values)[:, None, None] for values in (model.data.mean, model.data.std)
    )
    sizes = [(67, 45) if model.spec.module_name else (64, 32)]
    examples = [mean + std * noise for noise in make_examples(model, is_size_fixed, sizes)]
    metadata = {key: json.dumps(value) for key, value in describe_preprocessing(model).items()}
    write_onnx(fold(model), path, examples, is_size_fixed, metadata)
    size = "{}×{}".format(*examples[0].shape[2:]) if is_size_fixed else "any size"
    log.info("Checked against ONNX Runtime. It takes any batch of images of %s.", size)


def _write_mlflow_model(model: NormalizedModel, output_directory: Path) -> None:
    import mlflow.onnx
    import onnx
    import onnxruntime

    size = model.data.image_size or model.spec.stride
    example = torch.tensor(model.data.mean)[None, :, None, None].expand(-1, -1, size, size)
    output_directory.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=output_directory.parent) as scratch:
        graph_path = Path(scratch, "model.onnx")
        _write_graph(model, graph_path)
        mlflow.onnx.save_model(
            onnx.load(graph_path),
            Path(scratch, "model"),
            signature=make_signature(model),
            input_example={"images": example.contiguous().numpy()},
            pip_requirements=[f"{m.__name__}=={m.__version__}" for m in (onnx, onnxruntime)],
            onnx_execution_providers=["CPUExecutionProvider"],
            metadata=describe_preprocessing(model),
            save_as_external_data=False,
        )
        Path(scratch, "model").rename(output_directory)
