"""Figures that need the data as well as the models."""

from collections.abc import Iterator
from types import EllipsisType

import torch
import torch.nn.functional as F
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from lit_rotinv.datasets.classes import generate_colors
from lit_rotinv.datasets.info import IGNORE_INDEX, DataInfo
from lit_rotinv.evaluation.rotations import Predictor, RotatedPrediction
from lit_rotinv.models.checkpoint import NormalizedModel
from lit_rotinv.plotting import (
    add_legend,
    create_image_grid,
    escape_mathtext,
    show_classes,
    show_image,
)
from lit_rotinv.reports.filters import plot_feature_maps
from lit_rotinv.training.data import BaseDataModule

SCENE_COUNT = 3
MAX_SCENE_SIZE = 768
MAX_FEATURE_INPUT_SIZE = 256
TSNE_MODELS = ("pool_max", "sift_cnn", "sift_invariant")
TSNE_SAMPLES_PER_CLASS = 300
POSITION_GRID_SIZE = 48
MIN_POSITION_SCENES = 4
MAX_POSITION_PIXELS = 200_000_000
MAX_POSITION_CLASSES = 8
CHANGED_COLOR = (0.85, 0.1, 0.1, 1.0)


def generate_sample_figures(
    models: dict[str, NormalizedModel], data: BaseDataModule
) -> Iterator[tuple[str, Figure]]:
    """Yield the figures of `models` on the first test samples, with their file names."""
    info = data.info
    if not info.is_segmentation:
        image = data.get_evaluation_batch("test", range(1)).images[0].float()
        yield "feature_maps", plot_feature_maps(models, image)
        embedded = {label: model for label, model in models.items() if model.name in TSNE_MODELS}
        if len(embedded) > 1 and info.sizes["test"] > 2:
            yield "tsne", plot_tsne(embedded, data)
        return
    scenes = []
    for index in range(min(SCENE_COUNT, info.sizes["test"])):
        images, labels, _ = data.get_evaluation_batch("test", range(index, index + 1))
        window = _select_window(images[0], MAX_SCENE_SIZE)
        scenes.append((images[0][window].float(), labels[0][window].clone()))
    yield from _plot_scenes(models, scenes, info)
    image = scenes[0][0]
    stride = max(model.spec.stride for model in models.values())
    # Pooling is equivariant only on multiples of the stride, as the tiler's tiles are.
    if size := min(MAX_FEATURE_INPUT_SIZE, *image.shape[1:]) // stride * stride:
        yield "feature_maps", plot_feature_maps(models, image[_select_window(image, size)])


def _select_window(image: Tensor, size: int) -> tuple[EllipsisType, slice, slice]:
    """Return the index of the window of `size` with the most valid pixels, of those on a grid."""
    height, width = image.shape[1:]
    windows = [
        (..., slice(top, top + size), slice(left, left + size))
        for top in range(0, max(height - size, 0) + 1, size)
        for left in range(0, max(width - size, 0) + 1, size)
    ]
    return max(windows, key=lambda window: int(image[0][window].isfinite().sum()))


def _plot_scenes(
    models: dict[str, NormalizedModel], scenes: list[tuple[Tensor, Tensor]], info: DataInfo
) -> Iterator[tuple[str, Figure]]:
    """Yield the predictions beside the labels, and the pixels that a rotation changes."""
    colors = info.colours or generate_colors(len(info.classes))
    prediction_figure, prediction_axes = create_image_grid(len(scenes), len(models) + 2, 2)
    change_figure, change_axes = create_image_grid(len(scenes), len(models) + 1, 2)
    for row, (image, target) in enumerate(scenes):
        show_image(prediction_axes[row, 0], image)
        show_image(change_axes[row, 0], image.rot90(1, (1, 2)))
        show_classes(prediction_axes[row, 1], target, colors)
        for column, model in enumerate(models.values()):
            predictor = Predictor.from_model(model)
            upright = predictor(image[None])
            predicted = upright[0].masked_fill(image[0].isnan(), -1)
            show_classes(prediction_axes[row, column + 2], predicted, colors)
            (rotated,) = predictor.predict_rotated(image[None], None, upright, [90])
            _overlay_changes(change_axes[row, column + 1], rotated)
    for axes_row, titles in (
        (prediction_axes[0], ["image", "labels", *models]),
        (change_axes[0], ["image", *models]),
    ):
        for axes, title in zip(axes_row, titles, strict=True):
            axes.set_title(escape_mathtext(title.replace(" ", "\n", 1)), fontsize=9)
    add_legend(prediction_figure, info.classes, colors)
    prediction_figure.suptitle(escape_mathtext(f"{info.name}: test scenes"))
    change_figure.suptitle(escape_mathtext(f"{info.name}: class changes at 90° (red)"))
    yield "predictions", prediction_figure
    yield "changed_pixels", change_figure


def _overlay_changes(axes: Axes, prediction: RotatedPrediction) -> None:
    changed_mask = prediction.changed_mask[0]
    show_image(axes, prediction.images[0], alpha=0.3)
    overlay = changed_mask[..., None] * torch.tensor(CHANGED_COLOR)
    axes.imshow(overlay, extent=axes.images[0].get_extent())
    fraction = changed_mask.sum() / prediction.valid_mask.sum().clamp_min(1)
    axes.set_xlabel(f"{fraction:.2%} changed", fontsize=9)


def plot_class_positions(data: BaseDataModule) -> Figure:
    """Dhar's Figure 7.2: the frequency of the commonest classes by position in training scenes."""
    info = data.info
    affordable_count = max(MIN_POSITION_SCENES, int(MAX_POSITION_PIXELS / info.sample_pixels))
    scene_count = min(info.sizes["train"], affordable_count)
    size = (POSITION_GRID_SIZE, POSITION_GRID_SIZE)
    counts = torch.zeros(IGNORE_INDEX + 1, *size)
    for index in range(scene_count):
        labels = data.get_evaluation_batch("train", range(index, index + 1)).labels
        coarse = F.interpolate(labels[None].byte(), size, mode="nearest-exact")[0].long()
        counts.scatter_add_(0, coarse, torch.ones(coarse.shape))
    indices = sorted(info.scored_indices, key=lambda index: -int(counts[index].sum()))
    indices = [i for i in indices[:MAX_POSITION_CLASSES] if counts[i].any()] or indices[:1]
    figure, (axes_row,) = create_image_grid(1, len(indices), 2.2)
    figure.set_figheight(3.4)
    title = f"{info.name}: class frequency by position in {scene_count} scenes (%)"
    figure.suptitle(escape_mathtext(title))
    for axes, index in zip(axes_row, sorted(indices), strict=True):
        figure.colorbar(axes.imshow(100 * counts[index] / scene_count), location="bottom")
        axes.set_title(escape_mathtext(info.classes[index]), fontsize=9)
    return figure


@torch.no_grad()
def plot_tsne(models: dict[str, NormalizedModel], data: BaseDataModule) -> Figure:
    """Kumar's Figures 5 to 8: the features that enter the first fully connected layer."""
    from sklearn.decomposition import PCA  # Slow to import, and only this figure needs it.
    from sklearn.manifold import TSNE

    images, labels, _ = data.get_evaluation_batch("test", range(data.info.sizes["test"]))
    indices = torch.cat(
        [(labels == label).nonzero()[:TSNE_SAMPLES_PER_CLASS, 0] for label in labels.unique()]
    )
    figure, (axes_row,) = create_image_grid(1, len(models), 4)
    title = f"{data.info.name}: t-SNE of the features before the classifier"
    figure.suptitle(escape_mathtext(title))
    for axes, (label, model) in zip(axes_row, models.items(), strict=True):
        features = _compute_classifier_input(model, images[indices].float()).numpy()
        reduced = PCA(min(50, *features.shape), random_state=0).fit_transform(features)
        points = TSNE(perplexity=min(30, len(indices) - 1), random_state=0).fit_transform(reduced)
        for index, name in enumerate(data.info.classes):
            axes.scatter(*points[labels[indices] == index].T, s=4, label=escape_mathtext(name))
        axes.set_title(escape_mathtext(label))
    figure.legend(handles=list(axes_row[0].collections), loc="outside right center", markerscale=3)
    return figure


def _compute_classifier_input(model: NormalizedModel, images: Tensor) -> Tensor:
    inputs: list[Tensor] = []
    classifier = model.network.get_submodule(model.spec.head)
    with classifier.register_forward_pre_hook(lambda _, args: inputs.append(args[0])):
        for batch in images.split(64):
            model(batch)
    return torch.cat(inputs)
