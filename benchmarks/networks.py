"""Whole networks at prediction, on tensors in memory."""

from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.timing import DEVICE, Row, compare_timings
from lit_rotinv import create_model, symmetrize
from lit_rotinv.evaluation.rotations import Predictor
from lit_rotinv.inference.engine import Engine
from lit_rotinv.inference.tiler import Tiler
from lit_rotinv.nn.convert import fuse_batch_norm

NUM_CLASSES = 7
CANONICAL_BATCHES = {"resnet_invariant": (16, 3, 128, 128), "unet_pretrained": (1, 3, 352, 480)}


def _create_engine(network: torch.nn.Module) -> Engine:
    network.to(DEVICE, memory_format=torch.channels_last)  # type: ignore[call-overload]
    return Engine(lambda images: network(images.to(memory_format=torch.channels_last)), DEVICE)


def benchmark_scene(size: int) -> Iterator[Row]:
    """Compare unet_ring with the standard U-Net averaged over four rotations, in one tiler."""
    ring, standard = (
        fuse_batch_norm(create_model(name, 3, NUM_CLASSES).eval()) for name in ("unet_ring", "unet")
    )
    predictors = [
        Predictor(_create_engine(network), Tiler(128), NUM_CLASSES)
        for network in (ring, symmetrize(standard))
    ]
    for height, width, mark in ((size, size, ""), (size // 3 + 19, size // 2 + 9, " *")):
        image = torch.randn(1, 3, height, width, device=DEVICE)
        yield compare_timings(
            f"unet_ring prediction, {height}×{width}{mark}",
            *(partial(predictor, image) for predictor in predictors),
            round_count=2,
        )


def benchmark_canonical() -> Iterator[Row]:
    """Compare the canonical mode with averaging the same network over four rotations."""
    for name, shape in CANONICAL_BATCHES.items():
        network = create_model(name, 3, NUM_CLASSES, pretrained=False, mode=None).eval()
        images = torch.randn(shape, device=DEVICE)
        engines = [_create_engine(symmetrize(network, mode)) for mode in ("canonical", "average")]
        yield compare_timings(
            f"canonical {name}, {'×'.join(map(str, shape))}",
            *(partial(engine, images) for engine in engines),
            round_count=5,
        )
