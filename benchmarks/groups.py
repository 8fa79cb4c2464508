"""Training steps of group networks, against e2cnn (Weiler and Cesa) or another checkout."""

import sys
import warnings
from collections.abc import Iterator
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.timing import DEVICE, Row, Workload, compare_timings, list_native_dtypes
from lit_rotinv import create_model

RECORD: dict[str, Any] = {
    "rotations": 16,
    "fields": (24, 32, 36, 36, 64, 96),
    "kernels": (9, 7, 7, 7, 7, 5),
    "pool_after": (1, 3),
    "readout": 0,
    "taper": 0,
}
# Model name, shape of the images and shape of the labels.
PRESET_BATCHES = (
    ("steerable", (64, 1, 28, 28), (64,)),
    ("unet_steerable", (16, 3, 64, 64), (16, 64, 64)),
)
NUM_CLASSES = 10


def build_e2cnn_network() -> nn.Module:
    """Build the record architecture in e2cnn, with the feature map sizes of `SteerableNet`."""
    import e2cnn.gspaces
    import e2cnn.nn as enn

    warnings.filterwarnings("ignore", module="e2cnn")
    space = e2cnn.gspaces.Rot2dOnR2(RECORD["rotations"])
    image_type = enn.FieldType(space, [space.trivial_repr])
    types = [
        image_type,
        *(enn.FieldType(space, [space.regular_repr] * count) for count in RECORD["fields"]),
    ]
    layers = []
    for index, ((in_type, out_type), size) in enumerate(
        zip(pairwise(types), RECORD["kernels"], strict=True)
    ):
        # e2cnn's initialization takes minutes, and draws from about the same distribution.
        conv = enn.R2Conv(in_type, out_type, size, size // 2, bias=False, initialize=False)
        nn.init.normal_(conv.weights, std=(conv.weights.numel() / len(out_type)) ** -0.5)
        layers += [conv, enn.InnerBatchNorm(out_type), enn.ELU(out_type, inplace=True)]
        layers += [enn.PointwiseMaxPool(out_type, 2)] if index in RECORD["pool_after"] else []

    class Network(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.body = enn.SequentialModule(*layers, enn.GroupPooling(types[-1]))
            self.head = nn.Linear(RECORD["fields"][-1], NUM_CLASSES)

        def forward(self, x: Tensor) -> Tensor:
            return self.head(self.body(enn.GeometricTensor(x, image_type)).tensor.mean((2, 3)))

    return Network().to(DEVICE)


def _make_training_step(
    model: nn.Module, images: Tensor, labels: Tensor, dtype: torch.dtype
) -> Workload:
    optimizer = torch.optim.AdamW(model.to(DEVICE).train().parameters(), fused=True)

    def run_step() -> None:
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
            loss = F.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return run_step


def _compare_steps(
    title: str,
    models: list[nn.Module],
    image_shape: tuple[int, ...],
    label_shape: tuple[int, ...],
    round_count: int,
) -> Iterator[Row]:
    images = torch.randn(image_shape, device=DEVICE).to(memory_format=torch.channels_last)
    labels = torch.randint(NUM_CLASSES, label_shape, device=DEVICE)
    for dtype_name, dtype in list_native_dtypes().items():
        yield compare_timings(
            f"{title}, step on {'×'.join(map(str, image_shape))}, {dtype_name}",
            *(_make_training_step(model, images, labels, dtype) for model in models),
            round_count=round_count,
        )


def benchmark_record_step() -> Iterator[Row]:
    """Compare a training step of E2CNN's record architecture with e2cnn's."""
    models = [create_model("steerable", 1, NUM_CLASSES, **RECORD), build_e2cnn_network()]
    yield from _compare_steps("Record architecture", models, (16, 1, 28, 28), (16,), 2)


def benchmark_preset_steps(baseline: Path) -> Iterator[Row]:
    """Compare training steps of the group presets with those of the checkout at `baseline`."""
    for name, image_shape, label_shape in PRESET_BATCHES:
        arguments = (name, image_shape[1], NUM_CLASSES)
        models = [create_model(*arguments), _create_model_from_checkout(baseline, *arguments)]
        yield from _compare_steps(name, models, image_shape, label_shape, 9)


def _create_model_from_checkout(
    checkout: Path, name: str, in_channels: int, num_classes: int
) -> nn.Module:
    """Call the `create_model` of `checkout`, then restore this checkout's modules."""
    if not (checkout / "lit_rotinv" / "__init__.py").is_file():
        raise ValueError(f"baseline must be a checkout of lit-rotinv, got {checkout}")

    def unload_modules() -> dict[str, Any]:
        keys = [key for key in sys.modules if key.startswith(("lit_rotinv", "data_modules"))]
        return {key: sys.modules.pop(key) for key in keys}

    current_modules = unload_modules()
    sys.path.insert(0, str(checkout))
    try:
        return import_module("lit_rotinv").create_model(name, in_channels, num_classes)
    finally:
        sys.path.remove(str(checkout))
        unload_modules()
        sys.modules.update(current_modules)
