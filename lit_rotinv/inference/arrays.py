"""Prediction on arrays in memory."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lit_rotinv.datasets.formats import RunReader
from lit_rotinv.datasets.image_sources import ResizedSource
from lit_rotinv.datasets.resolution import compute_network_size
from lit_rotinv.errors import InputError
from lit_rotinv.hardware import resolve_device
from lit_rotinv.inference.engine import Precision, create_engine
from lit_rotinv.inference.map_format import MapFormat, encode_classes
from lit_rotinv.inference.scenes import ScenePrediction, predict_scenes
from lit_rotinv.inference.tiler import Tiler
from lit_rotinv.io.source import ArraySource
from lit_rotinv.models.checkpoint import NormalizedModel


def predict_array(
    model: NormalizedModel,
    array: NDArray[Any] | Tensor,
    *,
    any_values: bool = False,
    tile: int | None = None,
    device: str | torch.device | None = None,
    precision: Precision = "auto",
) -> NDArray[Any]:
    """Return the map that `predict` would write for an image in memory.

    Args:
        model: The result of `load`, or `Run.model`.
        array: Physical values of shape (bands, H, W), with the model's bands in their order, at
            the pixel size of its training files. NaN and masked values are nodata.
        any_values: If True, skip the check of the value range.
        tile: The tile size. By default, the one that the run stores.
        device: By default a GPU if there is one.
        precision: See `predict`.

    Returns:
        For a segmenter, (H, W) class values, with the map's nodata value (255 unless that is a
        class) at nodata. For a classifier, the class index as an array of shape ().

    Raises:
        InputError: `array` has another shape or value range than the training images.
    """
    info = model.data
    values = array.detach().cpu().numpy() if isinstance(array, Tensor) else np.asanyarray(array)
    if values.ndim != 3 or len(values) != len(info.mean) or not values.size:
        raise InputError(f"array must have shape ({len(info.mean)}, H, W), got {values.shape}")
    source = ArraySource(values)
    RunReader(info, any_values=any_values).check_values(source)
    size = compute_network_size(source, info)
    engine = create_engine(model, resolve_device(device), size[0] * size[1], precision)
    if not info.is_segmentation:
        return (
            engine(torch.from_numpy(ResizedSource(source, size).read())[None])[0]
            .argmax()
            .cpu()
            .numpy()
        )
    lookup = MapFormat.from_info(info).lookup
    result = np.empty(source.grid.size, lookup.dtype)
    scene = ScenePrediction(source, size, Tiler.from_model(model, tile), len(info.classes))
    for _, strips in predict_scenes(engine, [scene]):
        for window, probabilities in strips:
            result[window.slices] = lookup[encode_classes(probabilities)[0]]
    return result
