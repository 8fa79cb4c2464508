"""Exact right-angle invariance for any classifier or segmenter, by transforming its input."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map


class DihedralTransform(NamedTuple):
    """An optional left-right reflection followed by counter-clockwise 90° rotations."""

    quarter_turn_count: int
    reflected: bool = False

    def apply(self, images: Tensor) -> Tensor:
        """Transform the last two axes of `images`."""
        images = images.flip(-1) if self.reflected else images
        return _rotate_90(images, self.quarter_turn_count)

    def apply_inverse(self, output: Tensor) -> Tensor:
        """Invert the transform on a spatial map. Other outputs are returned unchanged."""
        if not _is_spatial(output):
            return output
        output = _rotate_90(output, -self.quarter_turn_count % 4)
        return output.flip(-1) if self.reflected else output


def list_transforms(reflections: bool = False) -> list[DihedralTransform]:
    """List the four rotations and, if `reflections`, their four reflections after them."""
    return [DihedralTransform(index % 4, index >= 4) for index in range(8 if reflections else 4)]


def _rotate_90(x: Tensor, count: int) -> Tensor:
    return x.rot90(count, (-2, -1)) if count else x


def _is_spatial(output: Tensor) -> bool:
    return output.ndim >= 3


def _map_outputs(function: Callable[..., Tensor], *outputs: Any) -> Any:
    """Apply `function` to corresponding tensors of nested dicts, tuples and lists."""

    def map_leaves(*leaves: Any) -> Tensor | None:
        if leaves[0] is None:
            return None
        if not isinstance(leaves[0], Tensor):
            raise TypeError(
                "output must be a tensor, or dicts, tuples and lists of tensors, "
                f"got {type(leaves[0]).__name__}"
            )
        return function(*leaves)

    return tree_map(map_leaves, *outputs)


def _copy_in_format_of(images: Tensor, reference: Tensor) -> Tensor:
    """Copy `images` to channels-last format if `reference` has it, else to contiguous format.

    Rounding depends on the strides, so they must not depend on the transform. The channel stride
    of `reference` is tested because `rot90` and `flip` preserve it.
    """
    if reference.ndim == 4 and reference.stride(1) == 1:
        return images.clone(memory_format=torch.channels_last)
    return images.clone(memory_format=torch.contiguous_format)


def _call_transformed(
    function: Callable[[Tensor], Any], images: Tensor, transform: DihedralTransform
) -> Any:
    output = function(_copy_in_format_of(transform.apply(images), images))
    return _map_outputs(transform.apply_inverse, output)


def average_over_transforms(
    function: Callable[[Tensor], Any], images: Tensor, reflections: bool = False
) -> Any:
    """Average `function` over the four rotations of `images`, rotating spatial outputs back.

    For a deterministic `function`, the result is bit-identical under rotation in any precision.

    Args:
        function: Maps images to a tensor, or to nested dicts, tuples and lists of tensors. In
            tensors with three or more axes, the last two are spatial. It receives channels-last
            images if `images` are channels-last, and contiguous ones otherwise.
        images: Tensor of shape (N, C, H, W).
        reflections: If True, the four reflections are averaged too.

    Returns:
        The mean, with the structure of the output of `function`.

    Raises:
        TypeError: If the output contains a value other than a tensor or None.

    >>> average_over_transforms(lambda x: x[:, :, 0, 0], torch.arange(4.0).view(1, 1, 2, 2))
    tensor([[1.5000]])
    """

    def sum_pairwise(transforms: list[DihedralTransform]) -> Any:
        if len(transforms) == 1:
            return _call_transformed(function, images, transforms[0])
        middle = len(transforms) // 2
        halves = (sum_pairwise(transforms[:middle]), sum_pairwise(transforms[middle:]))
        return _map_outputs(torch.add, *halves)

    # In (0° + 180°) + (90° + 270°), transforming the input only swaps the operands of additions,
    # which are commutative in floating point. The same holds for the sum with the reflections.
    transforms = list_transforms(reflections)
    ordered = [transforms[index] for index in (0, 2, 1, 3, 4, 6, 5, 7)[: len(transforms)]]
    return _map_outputs(lambda total: total / len(ordered), sum_pairwise(ordered))


class Symmetrized(nn.Module):
    """The wrapper that `symmetrize` returns. See there for the arguments."""

    def __init__(
        self, module: nn.Module, mode: str, reflections: bool, sample_in_training: bool
    ) -> None:
        super().__init__()
        if mode not in ("average", "canonical"):
            raise ValueError(f"mode must be 'average' or 'canonical', got {mode!r}")
        self.module = module
        self.mode = mode
        self.reflections = reflections
        self.sample_in_training = sample_in_training
        self.training = module.training

    def forward(self, x: Tensor) -> Any:
        if self.training and self.sample_in_training:
            return self._forward_sampled(x)
        if self.mode == "canonical":
            return self._forward_canonical(x)
        return average_over_transforms(self.module, x, self.reflections)

    def _forward_sampled(self, x: Tensor) -> Any:
        indices = torch.randint(8 if self.reflections else 4, x.shape[:1], device=x.device)
        if x.shape[-2] == x.shape[-1]:
            return self._forward_per_image(x, indices, None)
        # A 90° rotation changes the shape, so it is drawn on the host, for the whole batch.
        return self._forward_per_image(x, indices, bool(torch.randint(2, (), device="cpu")))

    def _forward_per_image(self, x: Tensor, indices: Tensor, swap_axes: bool | None) -> Any:
        """Run the module once, with image i under element `indices[i]` of `list_transforms`.

        For non-square images, `swap_axes` replaces the lowest bit of all `indices`.
        """
        steps: list[tuple[DihedralTransform, Tensor | None]] = []
        if self.reflections:
            steps.append((DihedralTransform(0, reflected=True), indices >= 4))
        steps.append((DihedralTransform(2), indices % 4 >= 2))
        if swap_axes is None:
            steps.append((DihedralTransform(1), indices % 2 == 1))
        elif swap_axes:
            steps.append((DihedralTransform(1), None))

        def invert_steps(output: Tensor) -> Tensor:
            if _is_spatial(output):
                for transform, mask in reversed(steps):
                    output = _select_images(mask, transform.apply_inverse(output), output)
            return output

        images = x
        for transform, mask in steps:
            images = _select_images(mask, transform.apply(images), images)
        return _map_outputs(invert_steps, self.module(_copy_in_format_of(images, x)))

    def _forward_canonical(self, x: Tensor) -> Any:
        # Only transforms that give height <= width are candidates, so a batch keeps one shape.
        height, width = x.shape[-2:]
        swap_axes = None if height == width else height > width
        transforms = list_transforms(self.reflections)
        scores = compute_orientation_scores(x, transforms)
        if swap_axes is not None:
            scores[:, 1 - swap_axes :: 2] = torch.iinfo(scores.dtype).min
        output = self._forward_per_image(x, scores.argmax(1), swap_axes)
        is_maximal = scores == scores.amax(1, keepdim=True)
        tied_indices = (is_maximal.sum(1) > 1).nonzero()[:, 0].tolist()
        for index in tied_indices:
            tied_outputs = [
                _call_transformed(self.module, x[index : index + 1], transform)
                for transform, is_tied in zip(transforms, is_maximal[index].tolist(), strict=True)
                if is_tied
            ]
            output = _map_outputs(partial(_replace_with_mean, index), output, *tied_outputs)
        return output


def _select_images(mask: Tensor | None, transformed: Tensor, original: Tensor) -> Tensor:
    """Take image i from `transformed` if `mask[i]`, or if there is no mask."""
    if mask is None:
        return transformed
    return torch.where(mask.view(-1, *[1] * (original.ndim - 1)), transformed, original)


def _replace_with_mean(index: int, batch: Tensor, *outputs: Tensor) -> Tensor:
    """Return `batch` with row `index` replaced by the mean of single-image `outputs`."""
    if batch.ndim == 0:
        return batch
    # Sorting fixes the order of the sum, and with it the rounding.
    first, *others = torch.stack(outputs).sort(0).values
    mean = sum(others, first) / len(outputs)
    return torch.cat([batch[:index], mean.to(batch.dtype), batch[index + 1 :]])


def compute_orientation_scores(x: Tensor, candidates: list[DihedralTransform]) -> Tensor:
    """Score how far toward the top and left each candidate moves the intensity centroid.

    The sums are over integers, so they do not depend on the order of the pixels.

    Args:
        x: Images of shape (N, C, H, W).
        candidates: Transforms to score.

    Returns:
        Int64 scores of shape (N, len(candidates)).
    """
    values = x.detach().to(torch.promote_types(x.dtype, torch.float32)).nan_to_num(0, 0, 0)
    peak = values.abs().amax((1, 2, 3), keepdim=True).clamp_min(1e-30)
    intensity = (values * (4096 / peak)).int().sum(1, dtype=torch.int32)
    moments = []
    for axis in (2, 1):
        profile = intensity.sum(axis)
        size = profile.shape[1]
        moments.append((profile * torch.arange(size - 1, -size, -2, device=x.device)).sum(1))
    scores = []
    for transform in candidates:
        up = moments[0]
        left = -moments[1] if transform.reflected else moments[1]
        for _ in range(transform.quarter_turn_count):
            up, left = -left, up
        scores.append(2 * up + left)
    return torch.stack(scores, 1)


def symmetrize(
    module: nn.Module,
    mode: str = "average",
    *,
    reflections: bool = False,
    sample_in_training: bool = False,
) -> nn.Module:
    """Make a classifier invariant, or a segmenter equivariant, under right-angle rotations.

    Both modes are bit-identical under rotation in any precision.

    Args:
        module: Maps (N, C, H, W) to a tensor, or to nested dicts, tuples and lists of tensors.
            In tensors with three or more axes, the last two are spatial.
        mode: "average" takes the mean output over the four rotations. "canonical" rotates each
            image to a canonical orientation and runs once; noise or a shift can change which
            orientation is selected.
        reflections: If True, the four reflections are included.
        sample_in_training: If True, training mode runs one pass, with a random transform per image.

    Returns:
        A wrapper that shares the parameters of `module`.

    Raises:
        ValueError: If `mode` is unknown.

    >>> model = symmetrize(nn.Conv2d(1, 2, 3), "canonical")
    >>> image = torch.rand(1, 1, 6, 9)
    >>> torch.equal(model(image.rot90(1, (2, 3))), model(image).rot90(1, (2, 3)))
    True
    """
    return Symmetrized(module, mode, reflections, sample_in_training)
