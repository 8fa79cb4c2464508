"""Figures of predictions, of their changes under rotation, and of confusion matrices."""

from collections.abc import Sequence

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from lit_rotinv.datasets.classes import generate_colors
from lit_rotinv.datasets.info import DataInfo
from lit_rotinv.evaluation.rotations import RotatedPrediction
from lit_rotinv.plotting import (
    Colors,
    add_legend,
    create_image_grid,
    escape_mathtext,
    show_classes,
    show_image,
)

MAX_ANNOTATED_CLASSES = 20


def show_changes(axes: Axes, prediction: RotatedPrediction) -> None:
    """Show the pixels of the first image whose class changed, in red."""
    changed = prediction.changed_mask[0]
    labels = torch.where(prediction.valid_mask[0], changed.long(), -1)
    show_classes(axes, labels, [(255, 255, 255), (200, 30, 30)])
    axes.set_xlabel(f"{changed.sum() / prediction.valid_mask.sum():.2%} changed", fontsize=9)


def plot_changes(examples: list[RotatedPrediction], classes: list[str], colors: Colors) -> Figure:
    """Plot each rotated example, with its predictions before and after the rotation."""
    is_map = bool(examples) and examples[0].predicted.ndim == 3
    figure, axes_grid = create_image_grid(4 if is_map else 1, max(len(examples), 1))
    figure.suptitle(
        "Predictions that change under rotation" if examples else "No prediction changed"
    )
    colors = colors or generate_colors(len(classes))
    for column, example in zip(axes_grid.T, examples, strict=False):
        show_image(column[0], example.images[0])
        column[0].set_title(f"rotated by {example.angle}°", fontsize=9)
        if is_map:
            for axes, labels in zip(column[1:], (example.upright, example.predicted), strict=False):
                show_classes(axes, labels[0].where(example.valid_mask[0], -1), colors)
            show_changes(column[3], example)
        else:
            names = [classes[int(index)] for index in (example.upright, example.predicted)]
            column[0].set_xlabel(escape_mathtext("\n→ ".join(names)), fontsize=9)
    if is_map:
        for row, label in zip(axes_grid, ("image", "upright", "rotated", "changed"), strict=True):
            row[0].set_ylabel(label)
        add_legend(figure, classes, colors)
    return figure


def plot_predictions(samples: Sequence[tuple[Tensor, Tensor, Tensor]], info: DataInfo) -> Figure:
    """Plot each (image, target, prediction) in a column."""
    figure, axes_grid = create_image_grid(3 if info.is_segmentation else 1, len(samples))
    colors = info.colours or generate_colors(len(info.classes))
    for column, (image, target, predicted) in zip(axes_grid.T, samples, strict=True):
        show_image(column[0], image)
        if info.is_segmentation:
            show_classes(column[1], target, colors)
            show_classes(column[2], predicted.masked_fill(image[0].isnan(), -1), colors)
        else:
            column[0].set_title(escape_mathtext(info.classes[int(target)]), fontsize=9)
            label = escape_mathtext(f"predicted: {info.classes[int(predicted)]}")
            column[0].set_xlabel(label, fontsize=8, color="black" if predicted == target else "red")
    if info.is_segmentation:
        for row, label in zip(axes_grid, ("image", "labels", "prediction"), strict=True):
            row[0].set_ylabel(label)
        add_legend(figure, info.classes, colors)
    return figure


def plot_confusion(confusion: Tensor, classes: Sequence[str], title: str = "") -> Figure:
    """Plot the counts, shaded by their fraction of each row."""
    size = min(3.5 + 0.55 * len(classes), 16)
    figure = Figure((size + 1, size), layout="constrained")
    axes = figure.subplots()
    fractions = confusion / confusion.sum(1, keepdim=True).clamp_min(1)
    image = axes.imshow(100 * fractions, cmap="Blues", vmin=0, vmax=100)
    figure.colorbar(image, label="% of the reference class", shrink=0.7)
    names = list(map(escape_mathtext, classes))
    axes.set_xticks(range(len(names)), names, rotation=45, ha="right")
    axes.set_yticks(range(len(names)), names)
    axes.set(xlabel="Predicted", ylabel="Reference", title=escape_mathtext(title))
    if len(classes) <= MAX_ANNOTATED_CLASSES:
        for row, column in torch.cartesian_prod(*[torch.arange(len(classes))] * 2).tolist():
            color = "white" if fractions[row, column] > 0.5 else "black"
            text = f"{int(confusion[row, column]):,}"
            axes.text(column, row, text, ha="center", va="center", color=color, fontsize=8)
    return figure
