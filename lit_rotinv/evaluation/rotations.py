"""Predictions under rotation, for `fit`, `test`, `audit` and the report."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from lit_rotinv.datasets.info import IGNORE_INDEX
from lit_rotinv.datasets.transforms import rotate_images
from lit_rotinv.hardware import full_precision
from lit_rotinv.inference.engine import Engine, wrap_model
from lit_rotinv.inference.tiler import Tiler
from lit_rotinv.models.checkpoint import NormalizedModel
from lit_rotinv.nn.resample import make_disc_mask

RIGHT_ANGLES = (0, 90, 180, 270)
IMAGE_ANGLES = tuple(range(0, 360, 10))
SCENE_ANGLES = tuple(range(0, 360, 30))
NO_LABEL = -1
PERTURBATIONS = ("noise", "shift")
# The noise's standard deviation, as a fraction of each band's: bands can differ 1,000-fold.
NOISE_FRACTION = 0.02


class RotatedPrediction(NamedTuple):
    """A prediction on rotated images. For a segmenter, every map is rotated to match them.

    Attributes:
        angle: The counter-clockwise rotation in degrees.
        images: The rotated images.
        predicted: Their predicted class indices.
        upright: The class indices that were predicted before the rotation.
        target: The labels, or `NO_LABEL`.
        valid_mask: Where the predictions are compared.
    """

    angle: int
    images: Tensor
    predicted: Tensor
    upright: Tensor
    target: Tensor
    valid_mask: Tensor

    @property
    def changed_mask(self) -> Tensor:
        return (self.predicted != self.upright) & self.valid_mask


@dataclass(frozen=True)
class Predictor:
    """Maps (N, C, H, W) images to class indices, in tiles if there is a `tiler`."""

    engine: Engine
    tiler: Tiler | None = None
    num_classes: int = 0
    black_background: bool = False

    @classmethod
    def from_model(cls, model: NormalizedModel, engine: Engine | None = None) -> Self:
        """Return a run's predictor. By default it calls `model` itself."""
        info = model.data
        tiler = Tiler.from_model(model) if info.is_segmentation else None
        return cls(engine or wrap_model(model), tiler, len(info.classes), info.black_background)

    def __call__(self, images: Tensor) -> Tensor:
        if self.tiler is None:
            return compute_class_indices(self.engine(images), 1)
        scenes = (self.engine.predict_scene(x, self.tiler, self.num_classes) for x in images)
        return torch.stack([torch.cat([compute_class_indices(s, 0) for s in x]) for x in scenes])

    def predict_rotated(
        self, images: Tensor, labels: Tensor | None, upright: Tensor, angles: Sequence[int]
    ) -> Iterator[RotatedPrediction]:
        """Yield the prediction at each of `angles`, given the `upright` one.

        If any angle is not a right angle, maps are compared on the inscribed disc at all angles,
        because the corners leave the image.
        """
        is_map = upright.ndim == 3
        target = torch.full_like(upright, NO_LABEL) if labels is None else labels.long()
        valid_mask = torch.ones_like(upright, dtype=torch.bool)
        if is_map:
            target = target.masked_fill(target == IGNORE_INDEX, NO_LABEL)
            valid_mask = ~images.isnan().any(1)
        if is_map and any(angle % 90 for angle in angles):
            size = min(images.shape[2:])
            top, left = ((length - size) // 2 for length in images.shape[2:])
            square = (..., slice(top, top + size), slice(left, left + size))
            cropped = images[square]
            upright = upright if cropped.shape == images.shape else self(cropped)
            images = cropped
            target = target[square]
            valid_mask = valid_mask[square] & (make_disc_mask(size, size, images) == 1)
        for angle in angles:
            rotated = _rotate(images, angle, self.black_background, "bilinear")
            reference_maps = [upright, target, valid_mask]
            if is_map:
                # Mirrored padding would bring pieces of the disc back into the corners.
                reference_maps = [
                    _rotate(m[:, None], angle, True, "nearest")[:, 0] for m in reference_maps
                ]
                reference_maps[2] = reference_maps[2] & ~rotated[:, 0].isnan()
            yield RotatedPrediction(
                angle, rotated, self(rotated) if angle else upright, *reference_maps
            )

    def predict_perturbed(self, images: Tensor, upright: Tensor) -> Iterator[RotatedPrediction]:
        """Yield the predictions under slight noise (`angle` 0) and a one-pixel shift (`angle` 1).

        A canonical frame is exact under rotation, but either perturbation can flip it.
        """
        # The same noise for each image, so that the result does not depend on the batching.
        noise = torch.randn(images.shape[1:], generator=torch.Generator().manual_seed(0))
        std = images.nan_to_num().std((2, 3), keepdim=True)
        noisy = images + NOISE_FRACTION * std * noise.to(images)
        shifted = torch.cat([images[..., :1], images[..., :-1]], -1)
        is_map = upright.ndim == 3
        target = torch.full_like(upright, NO_LABEL)
        shifted_upright = (
            torch.cat([upright[..., :1], upright[..., :-1]], -1) if is_map else upright
        )
        for index, (perturbed, expected) in enumerate(
            ((noisy, upright), (shifted, shifted_upright))
        ):
            valid_mask = ~perturbed.isnan().any(1) if is_map else torch.ones_like(target).bool()
            yield RotatedPrediction(index, perturbed, self(perturbed), expected, target, valid_mask)


def _rotate(images: Tensor, angle: int, black_background: bool, mode: str) -> Tensor:
    """Rotate counter-clockwise. Right angles move pixels without resampling."""
    if angle % 90 == 0:
        return images.rot90(angle // 90, (2, 3))
    if not 0 < angle < 90 and images.shape[2] == images.shape[3]:
        # Angles that are a right angle apart then give the same pixels, which `OutputCache` finds.
        return _rotate(images, angle % 90, black_background, mode).rot90(angle // 90, (2, 3))
    with full_precision(images.device):
        degrees = torch.tensor(float(angle), device=images.device)
        source = images if images.is_floating_point() else images.float()
        return rotate_images(source, degrees, black_background, mode).to(images.dtype)


def compute_class_indices(scores: Tensor, axis: int) -> Tensor:
    """Return the argmax, or the sign of a single logit. `max` is several times faster for it."""
    if scores.shape[axis] == 1:
        return (scores.squeeze(axis) > 0).long()
    return scores.max(axis).indices
