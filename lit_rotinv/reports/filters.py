"""Figures of the bases, of learned kernels, and of feature maps."""

from contextlib import ExitStack

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor, nn

from lit_rotinv.hardware import full_precision
from lit_rotinv.models.checkpoint import NormalizedModel
from lit_rotinv.nn import BasisConv2d, GroupConv2d, bases, symmetrize
from lit_rotinv.nn.symmetrize import Symmetrized
from lit_rotinv.plotting import create_image_grid, escape_mathtext, show_image

MAX_KERNEL_COUNT = 10
MIN_FEATURE_MAP_SIZE = 6
# A smaller difference, relative to the map's peak, is float32 rounding.
ROUNDING_TOLERANCE = 1e-4

Convolution = nn.Conv2d | BasisConv2d | GroupConv2d


def _show_signed(axes: Axes, values: Tensor, limit: float | None = None) -> None:
    array = values.detach().numpy()
    limit = limit or float(abs(array).max()) or 1
    axes.imshow(array, cmap="RdBu_r", vmin=-limit, vmax=limit)


def _label_row(axes: Axes, label: str) -> None:
    text = escape_mathtext(label.replace(" ", "\n"))
    axes.set_ylabel(text, rotation=0, ha="right", va="center", fontsize=8)


def _plot_filter_rows(title: str, rows: dict[str, Tensor]) -> Figure:
    """Plot each (count, H, W) tensor of `rows`. Fixed margins are faster than a layout engine."""
    column_count = max(map(len, rows.values()))
    width = max(1.4 + 0.75 * column_count, 5)
    height = 0.6 + 0.75 * len(rows)
    figure = Figure((width, height))
    figure.suptitle(title, y=1 - 0.1 / height)
    grid = figure.add_gridspec(
        len(rows), column_count, left=1.3 / width, right=0.99, bottom=0.1 / height,
        top=1 - 0.5 / height, wspace=0.1, hspace=0.1,
    )  # fmt: skip
    for row, (label, filters) in enumerate(rows.items()):
        for column, kernel in enumerate(filters):
            axes = figure.add_subplot(grid[row, column], xticks=[], yticks=[])
            _show_signed(axes, kernel)
            if column == 0:
                _label_row(axes, label)
    return figure


def plot_filter_banks() -> Figure:
    banks = {
        "Schmid σ₀ 49×49": bases.schmid_basis(49, sigma_set=0)(),
        "Schmid σ₄ 5×5": bases.schmid_basis(5)(),
        "Gaussian derivatives": bases.gaussian_basis(5)(),
        "Rings": bases.ring_indicators(5),
        "Harmonics": bases.harmonic_filters(5, 4),
    }
    return _plot_filter_rows("The filter banks", {k: bank[:15] for k, bank in banks.items()})


def list_spatial_layers(model: nn.Module) -> list[Convolution]:
    """Return the convolutions whose kernel is larger than 1×1."""
    return [m for m in model.modules() if isinstance(m, Convolution) and m.weight.shape[-1] > 1]


@torch.no_grad()
def plot_learned_kernels(models: dict[str, NormalizedModel]) -> Figure:
    """Dhar's Figures 4 and 5."""
    rows = {}
    for label, model in models.items():
        kernels = list_spatial_layers(model)[:2][-1].weight.flatten(0, 1)
        rows[label] = kernels[:: max(1, len(kernels) // MAX_KERNEL_COUNT)][:MAX_KERNEL_COUNT]
    return _plot_filter_rows("Learned kernels of the second spatial layer", rows)


class _FeatureExtractor(nn.Module):
    """Returns the output of the last spatial layer that has at least `MIN_FEATURE_MAP_SIZE`."""

    def __init__(self, network: nn.Module, num_classes: int) -> None:
        super().__init__()
        self.network = network
        self.num_classes = num_classes

    def forward(self, images: Tensor) -> Tensor:
        features = [images]

        def record_output(layer: nn.Module, _: object, output: Tensor) -> None:
            if isinstance(layer, GroupConv2d):
                # A rotation permutes the orientations, so only their maximum is equivariant.
                output = output.unflatten(1, (layer.group.order, -1)).amax(1)
            is_logits = output.shape[1:] == (self.num_classes, *images.shape[2:])
            if min(output.shape[2:]) >= MIN_FEATURE_MAP_SIZE and not is_logits:
                features[0] = output.clone()

        with ExitStack() as hooks:
            for layer in list_spatial_layers(self.network):
                hooks.enter_context(layer.register_forward_hook(record_output))
            self.network(images)
        return features[0]


def compute_feature_maps(model: NormalizedModel, image: Tensor) -> tuple[Tensor, Tensor]:
    """Return the most varied feature map of a (C, H, W) image, and that of its 90° rotation.

    Inside `symmetrize` no single pass is equivariant, so the map is symmetrized as the logits are.
    """
    network = model.network
    num_classes = len(model.data.classes)
    extractor: nn.Module = _FeatureExtractor(network, num_classes)
    if isinstance(network, Symmetrized):
        extractor = _FeatureExtractor(network.module, num_classes)
        extractor = symmetrize(extractor, network.mode, reflections=network.reflections)
    with full_precision(image.device):
        upright = extractor(model.normalize(image[None]))[0]
        rotated = extractor(model.normalize(image[None].rot90(1, (2, 3))))[0]
    channel = upright.flatten(1).std(1).argmax()
    return upright[channel], rotated[channel]


def plot_feature_maps(models: dict[str, NormalizedModel], image: Tensor) -> Figure:
    """Dhar's Figures 7 to 9: a late feature map of `image`, upright and rotated."""
    figure, axes_grid = create_image_grid(len(models), 5, 1.7)
    figure.suptitle("A late feature map of an image and of its rotation")
    titles = ("image", "feature map", "of the image at 90°", "rotated back", "difference")
    for axes, title in zip(axes_grid[0], titles, strict=True):
        axes.set_title(title, fontsize=9)
    for row, (label, model) in zip(axes_grid, models.items(), strict=True):
        show_image(row[0], image)
        _label_row(row[0], label)
        upright, rotated = compute_feature_maps(model, image)
        limit = float(upright.abs().max()) or 1
        for axes, values in zip(row[1:4], (upright, rotated, rotated.rot90(-1)), strict=True):
            _show_signed(axes, values, limit)
        if isinstance(model.network, Symmetrized):
            is_averaged = model.network.mode == "average"
            note = "mean over the rotations" if is_averaged else "in the canonical frame"
            row[1].set_xlabel(note, fontsize=8)
        _show_difference(row[4], (rotated.rot90(-1) - upright) / limit, model.spec.exact)
    return figure


def _show_difference(axes: Axes, difference: Tensor, is_exact: bool) -> None:
    error = float(difference.abs().max())
    if error < ROUNDING_TOLERANCE:
        text = f"zero, up to\nrounding ({error:.0e})" if error else "exactly zero"
        axes.text(0.5, 0.5, text, ha="center", va="center", fontsize=9)
        axes.set_axis_off()
    else:
        _show_signed(axes, difference, 1)
        cause = "this layer is not equivariant" if is_exact else "not an exact model"
        axes.set_xlabel(f"max. {100 * error:.3g}% of peak:\n{cause}", fontsize=8)
