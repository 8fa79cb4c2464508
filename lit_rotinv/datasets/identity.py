"""Digests and thumbnails that identify an image's content under the eight square symmetries."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from lit_rotinv.io.digests import compute_digest
from lit_rotinv.io.source import ImageSource
from lit_rotinv.io.strips import STRIP_ROWS

THUMBNAIL_SIZE = 16
# The thumbnails of a re-encoded copy differ by less than these fractions of their std.
MAX_RMS_DIFFERENCE = 0.1
MAX_PEAK_DIFFERENCE = 0.4
NEIGHBOR_COUNT = 16
# An exact search is quadratic in 16 dimensions, and a copy is far closer than other neighbors.
SEARCH_TOLERANCE = 3
COMPARISON_BATCH_SIZE = 4096
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class Identity(NamedTuple):
    """What is compared to find copies of an image.

    Attributes:
        content: A digest of the pixel values, whatever the file format.
        orbit: A digest that is the same for all rotations and reflections.
        thumbnail: The mean over bands at 16×16, flattened.
    """

    content: str
    orbit: str
    thumbnail: NDArray[np.float32]


class IdentityReader:
    """Iterates over the strips of `source`, after which `get_identity` describes them."""

    def __init__(self, source: ImageSource, read_whole: bool = False) -> None:
        self.source = source
        self.row_count = source.grid.height if read_whole else STRIP_ROWS
        self.content = hashlib.sha1(usedforsecurity=False)
        self.row_sums: list[NDArray[np.uint64]] = []
        self.column_sums = np.zeros(source.grid.width, np.uint64)
        self.pooled_rows: list[Tensor] = []

    def __iter__(self) -> Iterator[Tensor]:
        grid = self.source.grid
        for window in grid.window.split(self.row_count, grid.width):
            pixels = np.ascontiguousarray(self.source.read(window))
            self.content.update(pixels.data)
            hashes = np.zeros(window.size, np.uint64)
            for band in pixels.view(np.uint32):
                hashes += band
                hashes *= _MULTIPLIER
                hashes ^= hashes >> np.uint64(29)
            self.row_sums.append(hashes.sum(1, np.uint64))
            self.column_sums += hashes.sum(0)
            strip = torch.from_numpy(pixels)
            gray = strip.mean(0)
            planes = torch.stack([gray.nan_to_num(), (~gray.isnan()).float()])
            self.pooled_rows.append(F.adaptive_avg_pool1d(planes, THUMBNAIL_SIZE))
            yield strip

    def get_identity(self) -> Identity:
        """Return the identity of the strips that were read."""
        # A symmetry can only reverse and swap the row and column sums of the pixels' hashes.
        profiles = (np.concatenate(self.row_sums), self.column_sums)
        orbit = compute_digest(*sorted(min(p.tobytes(), p[::-1].tobytes()) for p in profiles))
        pooled = F.adaptive_avg_pool1d(torch.cat(self.pooled_rows, 1).mT, THUMBNAIL_SIZE).mT
        total, valid_fraction = pooled
        # Nodata counts as the mean, or else images with the same border would look alike.
        thumbnail = total + (1 - valid_fraction) * (total.sum() / valid_fraction.sum()).nan_to_num()
        return Identity(self.content.hexdigest()[:16], orbit, thumbnail.numpy().flatten())


def find_near_copies(identities: Sequence[Identity]) -> list[tuple[int, int]]:
    """Return index pairs of images that are equal up to a symmetry and lossy compression."""
    from scipy.spatial import KDTree

    if len(identities) < 2:
        return []
    thumbnails = np.array([identity.thumbnail for identity in identities], np.float32).reshape(
        -1, THUMBNAIL_SIZE, THUMBNAIL_SIZE
    )
    stds = thumbnails.std((1, 2))

    def list_symmetries(images: NDArray[np.float32]) -> list[NDArray[np.float32]]:
        return [np.rot90(x, k, (1, 2)) for x in (images, images[..., ::-1]) for k in range(4)]

    # Candidates are neighbors by the mean over all symmetries, of which a quadrant is enough.
    half = THUMBNAIL_SIZE // 2
    quadrant = np.mean([x[:, :half, :half] for x in list_symmetries(thumbnails)], 0)
    features = quadrant.reshape(-1, half // 2, 2, half // 2, 2).mean((2, 4)).reshape(len(stds), -1)
    count = min(NEIGHBOR_COUNT, len(stds))
    distances, neighbors = KDTree(features).query(features, count, SEARCH_TOLERANCE)
    is_close = distances < (MAX_RMS_DIFFERENCE * stds * features.shape[1] ** 0.5)[:, None]
    first, ranks = np.nonzero(is_close & (neighbors != np.arange(len(stds))[:, None]))
    second = neighbors[first, ranks]
    is_copy = np.zeros(len(first), bool)
    for start in range(0, len(first), COMPARISON_BATCH_SIZE):
        batch = slice(start, start + COMPARISON_BATCH_SIZE)
        originals = thumbnails[first[batch]]
        for transformed in list_symmetries(thumbnails[second[batch]]):
            difference = np.abs(transformed - originals) / stds[first[batch], None, None]
            is_copy[batch] |= (np.square(difference).mean((1, 2)) < MAX_RMS_DIFFERENCE**2) & (
                difference.max((1, 2)) < MAX_PEAK_DIFFERENCE
            )
    return list(zip(first[is_copy].tolist(), second[is_copy].tolist(), strict=True))
