"""How much any model's predictions change under rotation, and which layers cause it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor, nn
from tqdm import tqdm

from lit_rotinv.errors import InputError
from lit_rotinv.evaluation import scores
from lit_rotinv.evaluation.equivariance import find_breaking_layers
from lit_rotinv.evaluation.metrics import AngleConfusion
from lit_rotinv.evaluation.rotations import (
    RIGHT_ANGLES,
    SCENE_ANGLES,
    Predictor,
    RotatedPrediction,
)
from lit_rotinv.inference.engine import Engine, create_engine
from lit_rotinv.models.checkpoint import NormalizedModel, evaluation_mode

EXAMPLE_COUNT = 6
PROBE_SIZE = 128

Images = Tensor | Sequence[Tensor]
# The changed fraction and the prediction at the worst angle, by image index.
Examples = dict[int, tuple[float, RotatedPrediction]]


@dataclass
class Audit:
    """The result of `audit`.

    Attributes:
        changed_percent: The percentage of changed predictions by angle.
        scores: The accuracy or mean IoU by angle, if there were labels.
        breaking_layers: The layers that are not equivariant, in call order.
        examples: The images whose predictions change most.
    """

    changed_percent: dict[int, float]
    scores: dict[int, float]
    breaking_layers: list[str]
    examples: list[RotatedPrediction] = field(repr=False)
    classes: list[str] = field(repr=False)
    colors: list[list[int]] = field(repr=False)

    @property
    def first_breaking_layer(self) -> str | None:
        return self.breaking_layers[0] if self.breaking_layers else None

    def __str__(self) -> str:
        lines = ["Angle  Changed %" + ("  Score %" if self.scores else "")]
        for angle, changed in self.changed_percent.items():
            score = f"  {100 * self.scores[angle]:7.2f}" if self.scores else ""
            lines.append(f"{angle:4}°  {changed:9.3f}{score}")
        if self.breaking_layers:
            first, *others = self.breaking_layers
            lines.append(f"Equivariance first breaks at {first} ({len(others)} more after it).")
        else:
            lines.append("No layer breaks equivariance at right angles.")
        return "\n".join(lines)

    def save_picture(self, path: str | Path) -> None:
        """Write a figure of the examples to `path`."""
        from lit_rotinv.evaluation.figures import plot_changes  # Imports matplotlib.
        from lit_rotinv.plotting import save_figure

        save_figure(plot_changes(self.examples, self.classes, self.colors), path)


def audit(
    model: nn.Module,
    images: Images,
    labels: Images | Sequence[int] | None = None,
    angles: Iterable[int] = SCENE_ANGLES,
) -> Audit:
    """Compare a model's predictions on rotated images with those on the upright ones.

    Args:
        model: A network that returns logits of shape (N, classes) or (N, classes, H, W).
        images: (N, C, H, W), or a sequence of (C, H, W), in the form that `model` takes.
        labels: A class index or an (H, W) map for each image.
        angles: Counter-clockwise angles in degrees.

    Raises:
        InputError: The images, the labels or the model's output have another shape.
    """
    if len(images) == 0 or images[0].ndim != 3:
        raise InputError("images must have shape (N, C, H, W) with N >= 1")
    if labels is not None and len(labels) != len(images):
        raise InputError(f"labels must have length {len(images)}, got {len(labels)}")
    with evaluation_mode(model):
        return _run_audit(model, images, labels, sorted({0, *(a % 360 for a in angles)}))


def _run_audit(
    model: nn.Module, images: Images, labels: Images | Sequence[int] | None, angles: list[int]
) -> Audit:
    parameter = next(model.parameters(), torch.empty(0))
    predictor = Predictor(Engine(model, parameter.device))
    probe = images[0][None].to(parameter)
    info = None
    if isinstance(model, NormalizedModel):
        info = model.data
        pixel_count = len(angles) * sum(image[0].numel() for image in images)
        predictor = Predictor.from_model(model, create_engine(model, parameter.device, pixel_count))
        probe = probe[..., :PROBE_SIZE, :PROBE_SIZE] if info.is_segmentation else probe
    output = Engine(model, parameter.device)(probe)
    if not isinstance(output, Tensor) or output.ndim not in (2, 4):
        raise InputError("model must return logits of shape (N, classes) or (N, classes, H, W)")
    classes = info.classes if info else [str(i) for i in range(max(output.shape[1], 2))]
    totals = AngleConfusion(angles, len(classes)).to(parameter.device)
    # Right angles are compared on whole images, and only the others on the inscribed disc.
    groups = [[a for a in angles if (a in RIGHT_ANGLES) == is_right] for is_right in (True, False)]
    examples: Examples = {}
    batch_size = predictor.engine.get_batch_size(images[0]) if isinstance(images, Tensor) else 1
    for start in tqdm(
        range(0, len(images), batch_size), "Auditing", leave=False, delay=1, disable=None
    ):
        indices = range(start, min(start + batch_size, len(images)))
        batch = torch.stack([images[i] for i in indices]).to(parameter)
        target = None
        if labels is not None:
            target = torch.stack([torch.as_tensor(labels[i]) for i in indices]).to(parameter.device)
        upright = predictor(batch)
        for group in groups:
            for prediction in predictor.predict_rotated(batch, target, upright, group):
                totals.update([prediction])
                examples = _update_examples(examples, prediction, start)
    counts = totals.compute()
    scored_indices = info.scored_indices if info else list(range(len(classes)))
    confusion = counts["confusion"]
    score = (
        scores.mean_iou(confusion, scored_indices)
        if output.ndim == 4
        else scores.accuracy(confusion)
    )
    # Noise exposes a layer's asymmetry even if this image is blank or symmetric.
    noise = torch.rand(probe.shape, generator=torch.Generator().manual_seed(0)).to(parameter)
    probe = probe.nan_to_num()
    return Audit(
        dict(zip(angles, counts["changed_percent"].tolist(), strict=True)),
        {} if labels is None else dict(zip(angles, score.tolist(), strict=True)),
        find_breaking_layers(model, probe + noise * (probe.std().nan_to_num() or 1) / 10),
        [prediction for _, prediction in examples.values()],
        classes,
        info.colours if info else [],
    )


def _update_examples(examples: Examples, prediction: RotatedPrediction, start: int) -> Examples:
    """Return the images that change most, including those of a batch that begins at `start`."""
    changed = prediction.changed_mask.reshape(len(prediction.images), -1)
    for offset, fraction in enumerate(changed.float().mean(1).tolist()):
        if fraction > examples.get(start + offset, (0, None))[0]:
            tensors = (tensor[offset : offset + 1].cpu() for tensor in prediction[1:])
            examples[start + offset] = (fraction, RotatedPrediction(prediction.angle, *tensors))
    return dict(sorted(examples.items(), key=lambda item: -item[1][0])[:EXAMPLE_COUNT])
