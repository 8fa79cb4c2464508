"""Augmentation of scene crops with albumentations."""

import json
import logging
import warnings
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lit_rotinv.datasets.info import IGNORE_INDEX, DataInfo
from lit_rotinv.errors import InputError
from lit_rotinv.io.source import Pixels
from lit_rotinv.presets import read_yaml_mapping

log = logging.getLogger(__name__)


def _import_albumentations() -> Any:
    import albumentations  # Slow to import, and many runs do not need it.

    return albumentations


def build_pipeline(description: Any) -> Any:
    """Return an `albumentations.Compose`.

    Args:
        description: A `Compose`, a file that `albumentations.save` wrote, the result of
            `albumentations.to_dict`, or a list of `Name` and `{Name: {argument: value}}`.

    Raises:
        InputError: A transform or one of its arguments is unknown or invalid.
    """
    albumentations = _import_albumentations()
    if isinstance(description, albumentations.Compose):
        return description
    if isinstance(description, str | Path):
        description = read_yaml_mapping(Path(description))
    try:
        # albumentations only warns of a misspelled argument.
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Argument.* not valid")
            if isinstance(description, dict):
                return albumentations.from_dict(description)
            transforms = []
            for entry in description:
                mapping: dict[str, Any] = entry if isinstance(entry, dict) else {entry: None}
                ((name, arguments),) = mapping.items()
                transforms.append(getattr(albumentations, name)(**arguments or {}))
            return albumentations.Compose(transforms)
    except (AttributeError, KeyError, TypeError, ValueError, UserWarning) as error:
        raise InputError(f"augmentation is not a valid albumentations pipeline: {error}") from error


def serialize_pipeline(pipeline: Any) -> Any:
    """Return a `Compose` as plain values, without the transforms that are Python code."""
    albumentations = _import_albumentations()
    try:
        with warnings.catch_warnings(action="ignore"):
            description = json.loads(json.dumps(albumentations.to_dict(pipeline)))
        build_pipeline(description)
    except (InputError, NotImplementedError, TypeError, ValueError) as error:
        log.info("config.yaml will not hold the augmentation, which has custom code (%s).", error)
        return None
    return description


class CropAugmentation:
    """A random right-angle rotation and then the user's `pipeline`, for a crop and its labels."""

    def __init__(self, is_rotated: bool = False, pipeline: Any = None) -> None:
        self.is_rotated = is_rotated
        self.pipeline = build_pipeline(pipeline) if pipeline else None

    @cached_property
    def _rotation_pipeline(self) -> Any:
        return build_pipeline([{"RandomRotate90": {"p": 1}}])

    def __call__(
        self, image: Pixels, labels: NDArray[np.uint8], info: DataInfo, seed: int
    ) -> tuple[Pixels, NDArray[np.uint8]]:
        """Augment a (height, width, bands) image and its (height, width) labels."""
        if self.is_rotated:
            image, labels = _apply(self._rotation_pipeline, image, labels, seed)
        if self.pipeline is None:
            return image, labels
        # albumentations clips floats to [0, 1].
        low, high = info.value_range
        if info.dtype == "uint8" and low >= 0 and 1 < high <= 255:
            low, high = 0, 255
        span = np.float32(high - low or 1)
        scaled = (np.where(np.isnan(image), np.float32(info.mean), image) - np.float32(low)) / span
        result, labels = _apply(self.pipeline, scaled, labels, seed + 1)
        if result.shape != image.shape:
            raise InputError(f"augmentation changed a crop from {image.shape} to {result.shape}")
        return result * span + np.float32(low), labels


def _apply(pipeline: Any, image: Pixels, labels: NDArray[np.uint8], seed: int) -> tuple[Any, Any]:
    # albumentations ignores the global seeds, and would repeat its draws in every epoch.
    pipeline.set_random_seed(seed)
    # Transforms fill the borders and holes of a mask with 0, which is a class. A second mask of
    # ones shows where.
    result = pipeline(image=image, mask=labels, masks=np.ones((1, *labels.shape), np.uint8))
    return result["image"], np.where(result["masks"][0] == 1, result["mask"], IGNORE_INDEX)
