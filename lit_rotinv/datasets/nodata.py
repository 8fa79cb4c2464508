"""Filling nodata so that a segmenter sees no false edge there."""

import torch
from torch import Tensor


def mirror_into_nodata(image: Tensor) -> Tensor:
    """Return a (bands, H, W) image whose NaN pixels mirror the nearest valid ones.

    Each is reflected across the nearest valid pixel in its row or column, and tied directions are
    averaged, so the result commutes with right-angle rotations and reflections.
    """
    # The second pass reaches pixels that had no valid one in their row or column.
    for _ in range(2):
        missing = image[0].isnan()
        if not missing.any():
            break
        rows, columns = missing.nonzero().unbind(1)
        candidates = [
            *_reflect_along_rows(image, ~missing, rows, columns),
            *_reflect_along_rows(image.mT, ~missing.T, columns, rows),
        ]
        distances = torch.stack([distance for distance, _ in candidates])
        is_nearest = (distances == distances.amin(0)) & distances.isfinite()
        left, right, up, down = (
            values.where(selected, 0)
            for (_, values), selected in zip(candidates, is_nearest, strict=True)
        )
        # A symmetry only swaps the operands of each sum, so the rounding is the same.
        filled = ((left + right) + (up + down)) / is_nearest.sum(0)
        image = image.clone()
        image[:, rows, columns] = filled
    return image


def _reflect_along_rows(
    image: Tensor, valid: Tensor, rows: Tensor, columns: Tensor
) -> list[tuple[Tensor, Tensor]]:
    """Return the distance to a valid pixel and the mirrored values, to the left and the right."""
    width = valid.shape[1]
    indices = torch.arange(width, device=valid.device).expand_as(valid)
    to_left = indices.where(valid, -1).cummax(1).values[rows, columns]
    to_right = indices.where(valid, width).flip(1).cummin(1).values[rows, width - 1 - columns]
    results = []
    for edge, direction in ((to_left, 1), (to_right, -1)):
        distance = (edge - columns).abs().float().where((edge >= 0) & (edge < width), torch.inf)
        edge = edge.clamp(0, width - 1)
        mirrored = (2 * edge - columns + direction).clamp(0, width - 1)
        results.append((distance, image[:, rows, mirrored.where(valid[rows, mirrored], edge)]))
    return results
