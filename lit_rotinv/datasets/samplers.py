"""Samplers: where training crops are drawn."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from lit_rotinv.datasets.info import IGNORE_INDEX
from lit_rotinv.datasets.label_sources import Counts, Scene
from lit_rotinv.io.grid import Window

# A class is drawn with probability proportional to its area raised to this power.
CLASS_EXPONENT = 0.5
MAX_ATTEMPTS = 20


class CropSampler(Protocol):
    """Draws `count` indices, and then for each a scene's index and a window of `size`."""

    def draw_indices(self, rng: np.random.Generator, count: int) -> NDArray[np.intp]: ...

    def draw_window(
        self, rng: np.random.Generator, index: int, size: int
    ) -> tuple[int, Window]: ...


class UniformSampler:
    """Draws scenes in proportion to their labelled area, and crops uniformly inside them."""

    def __init__(self, scenes: Sequence[Scene], labeled_counts: Sequence[int]) -> None:
        self.sizes = [scene.image.grid.size for scene in scenes]
        self.probabilities = np.array(labeled_counts) / sum(labeled_counts)

    def draw_indices(self, rng: np.random.Generator, count: int) -> NDArray[np.intp]:
        return rng.choice(len(self.sizes), count, p=self.probabilities)

    def draw_window(self, rng: np.random.Generator, index: int, size: int) -> tuple[int, Window]:
        top, left = (int(rng.integers(max(length - size, 0) + 1)) for length in self.sizes[index])
        return index, Window(top, left, size, size)


class LabelSampler:
    """Draws a class, rare ones more often, and then a crop that holds a random pixel of it.

    Args:
        scenes: The training scenes.
        cells: The scene index and window of each cell of a partition of the labelled ground.
        counts: The pixels of each class in each cell, (cells, classes). They may be estimates.
    """

    def __init__(
        self, scenes: Sequence[Scene], cells: Sequence[tuple[int, Window]], counts: Counts
    ) -> None:
        self.scenes = scenes
        self.cells = cells
        self.cumulative_counts = counts.T.cumsum(1)
        weights = counts.sum(0) ** CLASS_EXPONENT
        self.probabilities = weights / weights.sum()

    def draw_indices(self, rng: np.random.Generator, count: int) -> NDArray[np.intp]:
        return rng.choice(len(self.probabilities), count, p=self.probabilities)

    def draw_window(self, rng: np.random.Generator, index: int, size: int) -> tuple[int, Window]:
        cumulative = self.cumulative_counts[index]
        # With estimated counts, a cell can turn out to be nodata or to lack the class.
        for _ in range(MAX_ATTEMPTS):
            cell_index = np.searchsorted(cumulative, rng.random() * cumulative[-1], "right")
            scene_index, cell = self.cells[cell_index]
            labels = self.scenes[scene_index].labels.read(cell)
            candidates = np.flatnonzero(labels == index)
            if len(candidates):
                break
        else:
            candidates = np.flatnonzero(labels != IGNORE_INDEX)
        row, column = divmod(int(rng.choice(candidates)) if len(candidates) else 0, cell.width)
        grid = self.scenes[scene_index].image.grid
        top, left = (
            int(np.clip(coordinate - rng.integers(size), 0, max(length - size, 0)))
            for coordinate, length in zip(
                (cell.top + row, cell.left + column), grid.size, strict=True
            )
        )
        return scene_index, Window(top, left, size, size)
