"""Splitting ground into training, validation and test regions, with a gap between them."""

import logging
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import shapely
from numpy.typing import NDArray

from lit_rotinv.datasets.label_sources import Counts
from lit_rotinv.datasets.splits import SPLITS
from lit_rotinv.errors import InputError
from lit_rotinv.io.grid import Geometries
from lit_rotinv.io.vector import split_parts

log = logging.getLogger(__name__)
TARGET_BLOCK_COUNT = 64
MIN_BLOCK_SIZE = 16
MAX_BLOCK_SIZE = 512
BLOCK_TO_GAP_RATIO = 16
MIN_GAP = 2

# The polygons of each split on one site, in pixel coordinates.
Regions = dict[str, Geometries]


@dataclass(frozen=True)
class Unit:
    """Ground that is assigned to one split: a block, or the sparse polygons that it holds."""

    site_index: int
    polygons: Geometries
    counts: Counts


def select_block_size(area: float) -> int:
    """Return the power of two that cuts `area` pixels into about `TARGET_BLOCK_COUNT` blocks."""
    size = 2 ** round(math.log2(max(area / TARGET_BLOCK_COUNT, 1)) / 2)
    return min(max(size, MIN_BLOCK_SIZE), MAX_BLOCK_SIZE)


def select_gap(block_size: int) -> int:
    """Return the default gap in pixels."""
    return max(MIN_GAP, block_size // BLOCK_TO_GAP_RATIO)


def assign_units(
    counts: Counts, fractions: dict[str, float], seed: int, is_reserved: NDArray[np.bool_]
) -> list[str]:
    """Return each unit's split, so that each held-out split has about its fraction of each class.

    Args:
        counts: The pixels of each class in each unit, (units, classes).
        fractions: The fraction of each held-out split.
        seed: The seed of the order in which units are considered.
        is_reserved: The units that must be in training.
    """
    totals = counts.sum(0)
    relative = counts[:, totals > 0] / totals[totals > 0]
    is_free = ~is_reserved
    # The unit with the most pixels of each class stays in training.
    is_free[relative.argmax(0)] = False
    order = list(range(len(counts)))
    random.Random(seed).shuffle(order)
    splits = ["train"] * len(counts)
    for remaining, (split, fraction) in enumerate(fractions.items(), 1 - len(fractions)):
        candidates = [index for index in order if is_free[index]]
        if len(candidates) + remaining < 1:
            raise InputError(
                f"the labels lie in {len(counts)} block(s), too few to hold out ground for "
                "validation and test and to train on every class. Add labels, lower "
                "--data.block_size, or give --data.val_aoi and --data.test_aoi"
            )
        deficit = np.full(relative.shape[1], fraction)
        selected = []
        for index in candidates[: len(candidates) + remaining]:
            if np.square(deficit - relative[index]).sum() < np.square(deficit).sum():
                selected.append(index)
                deficit = deficit - relative[index]
        errors = np.square(deficit - relative[candidates]).sum(1)
        for index in selected or [candidates[errors.argmin()]]:
            splits[index] = split
            is_free[index] = False
    return splits


def _keep_polygons(geometries: Geometries) -> Geometries:
    parts = split_parts(geometries)[0]
    return parts[shapely.area(parts) > 1e-3]


def _pair_with_unions(polygons: Geometries, others: Geometries) -> tuple[Geometries, Geometries]:
    """Return the indices of the `polygons` that meet `others`, and the union that each meets."""
    indices, matches = shapely.STRtree(others).query(polygons, "intersects")
    distinct, starts = np.unique(indices, return_index=True)
    groups = np.split(others[matches], starts[1:]) if len(starts) else []
    unions = [group[0] if len(group) == 1 else shapely.union_all(group) for group in groups]
    return distinct, np.array(unions, object)


def subtract_polygons(polygons: Geometries, others: Geometries, gap: float = 0) -> Geometries:
    """Return the parts of `polygons` that are further than `gap` from all `others`."""
    if gap:
        others = shapely.buffer(others, gap, join_style="mitre", mitre_limit=1.5)
    indices, unions = _pair_with_unions(polygons, others)
    result = polygons.copy()
    result[indices] = shapely.difference(polygons[indices], unions)
    return _keep_polygons(result)


def intersect_polygons(polygons: Geometries, others: Geometries) -> Geometries:
    """Return the parts of `polygons` inside any of `others`."""
    indices, unions = _pair_with_unions(polygons, others)
    return _keep_polygons(shapely.intersection(polygons[indices], unions))


def concatenate_polygons(arrays: Sequence[Geometries]) -> Geometries:
    """Return one array of all polygons, which is empty if there are none."""
    return np.concatenate([np.empty(0, object), *arrays])


def separate_regions(regions: Regions, gap: float, protected: Geometries) -> Regions:
    """Return `regions` with `gap` between any two splits.

    The gap is taken from training and then from validation, so that the test keeps the edges of
    its polygons. Around the `protected` training polygons it is taken from the held-out splits.
    """
    test = subtract_polygons(regions["test"], protected, gap)
    val = subtract_polygons(regions["val"], concatenate_polygons([protected, test]), gap)
    train = subtract_polygons(regions["train"], concatenate_polygons([val, test]), gap)
    return dict(zip(SPLITS, (train, val, test), strict=True))
