"""Drawing images, class maps and legends with matplotlib."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from torch import Tensor

from lit_rotinv.io.atomic import atomic_path

MAX_IMAGE_SIZE = 600
UNLABELED_COLOR = (128, 128, 128)
DPI = 110

Colors = Sequence[Sequence[int]]


def create_image_grid(row_count: int, column_count: int, inches: float = 1.8) -> tuple[Figure, Any]:
    """Return a figure and its (row_count, column_count) array of axes without ticks."""
    size = (max(column_count * inches, 5), row_count * inches + 0.7)
    figure = Figure(size, layout="constrained")
    axes_grid = figure.subplots(row_count, column_count, squeeze=False)
    for axes in axes_grid.flat:
        axes.set(xticks=[], yticks=[])
    return figure, axes_grid


def escape_mathtext(text: str) -> str:
    """Escape dollar signs, between which matplotlib would typeset `text`."""
    return text.replace("$", r"\$")


def _subsample_image(values: Tensor) -> Tensor:
    step = -(-max(values.shape[-2:]) // MAX_IMAGE_SIZE)
    return values[..., ::step, ::step]


def show_image(axes: Axes, image: Tensor, **options: Any) -> None:
    """Show the first three bands of (bands, H, W), or the first, stretched to their range."""
    bands = _subsample_image(image[:3] if len(image) >= 3 else image[:1]).float()
    low, high = bands.nanquantile(torch.tensor([0.005, 0.995]))
    stretched = ((bands - low) / (high - low)).nan_to_num().clamp(0, 1)
    axes.imshow(stretched.expand(3, -1, -1).permute(1, 2, 0), **options)


def show_classes(axes: Axes, labels: Tensor, colors: Colors) -> None:
    """Show (H, W) class indices. An index outside `colors` is gray."""
    palette = torch.tensor([*colors, UNLABELED_COLOR], dtype=torch.uint8)
    indices = _subsample_image(labels).long().clamp(-1, len(colors))
    axes.imshow(palette[indices], interpolation="nearest")


def add_legend(figure: Figure, names: Sequence[str], colors: Colors) -> None:
    """Add a legend below the axes, and make the figure taller to hold it."""
    patches = [
        Patch(facecolor=(r / 255, g / 255, b / 255), edgecolor="black", label=escape_mathtext(name))
        for name, (r, g, b) in zip(names, colors, strict=True)
    ]
    column_count = int(figure.get_figwidth() / 1.2)
    figure.set_figheight(figure.get_figheight() + 0.18 * (len(names) // column_count))
    figure.legend(handles=patches, loc="outside lower center", ncols=column_count, fontsize=8)


def save_figure(figure: Figure, path: str | Path) -> None:
    """Write `figure` atomically, in the format of the suffix of `path`."""
    with atomic_path(Path(path)) as temporary_path:
        figure.savefig(temporary_path, dpi=DPI)
