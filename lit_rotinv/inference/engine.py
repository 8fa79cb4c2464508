"""Running a model on batches, in the fastest runtime that keeps it exact."""

import copy
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_rotinv.datasets.nodata import mirror_into_nodata
from lit_rotinv.errors import InputError
from lit_rotinv.hardware import full_precision, release_free_memory
from lit_rotinv.inference.onnx_runtime import load_session
from lit_rotinv.inference.output_cache import OutputCache
from lit_rotinv.inference.tiler import Tiler
from lit_rotinv.io.grid import Window
from lit_rotinv.io.parallel import map_ordered
from lit_rotinv.models.checkpoint import NormalizedModel, extract_logits
from lit_rotinv.nn.convert import fuse_batch_norm
from lit_rotinv.nn.symmetrize import Symmetrized, average_over_transforms

# Batches of this many pixels keep a CPU's feature maps in its cache, and keep a GPU busy.
CPU_BATCH_PIXELS = 65_536
GPU_BATCH_PIXELS = 2_000_000
# Below this many pixels, exporting to ONNX takes longer than it saves.
MIN_ONNX_PIXELS = 2_000_000
# Large aligned tensors fragment the heap, so its free pages are released after this much output.
RELEASE_INTERVAL_BYTES = 96 << 20
AUTOCAST_DTYPES = {"bf16": torch.bfloat16, "16": torch.float16}

Precision = Literal["auto", "32", "bf16", "16"]


@dataclass(frozen=True)
class Engine:
    """A function from images to logits, with the way to batch calls to it.

    Attributes:
        function: Maps (N, C, H, W) physical values to logits.
        device: Where `function` runs.
        mirror_nodata: Whether nodata in tiles is mirrored from valid pixels first.
        worker_count: The number of batches that run at once.
        pad_batches: Whether a short batch is padded, so that all tiles get the same arithmetic.
    """

    function: Callable[[Tensor], Tensor]
    device: torch.device
    mirror_nodata: bool = False
    worker_count: int = 1
    pad_batches: bool = False

    def get_batch_size(self, image: Tensor) -> int:
        """Return how many images of this shape make a batch."""
        pixel_count = CPU_BATCH_PIXELS if self.device.type == "cpu" else GPU_BATCH_PIXELS
        return max(1, pixel_count // (image.shape[-2] * image.shape[-1]))

    def __call__(self, images: Tensor) -> Tensor:
        """Return the logits of one batch."""
        count = len(images)
        images = images.to(self.device)
        if self.pad_batches and (missing_count := self.get_batch_size(images) - count) > 0:
            images = torch.cat([images, images.new_zeros(missing_count, *images.shape[1:])])
        with full_precision(self.device):
            return self.function(images)[:count]

    def map[Key](self, items: Iterable[tuple[Key, Tensor]]) -> Iterator[tuple[Key, Tensor]]:
        """Yield the class probabilities of each (C, H, W) image in order, with its key.

        Batches span consecutive items of one shape, and run while the caller reads and writes.
        A map is NaN at nodata. An image without valid pixels is skipped, and gets (1, 1, 1) NaN.
        """
        thread_count = torch.get_num_threads()
        # Each worker already has a core, and OpenMP threads would spin against the others.
        torch.set_num_threads(1 if self.worker_count > 1 else thread_count)
        byte_count = 0
        try:
            for results in map_ordered(self._run_batch, self._group(items), self.worker_count):
                yield from results
                byte_count += sum(output.nbytes for _, output in results)
                if byte_count > RELEASE_INTERVAL_BYTES:
                    release_free_memory()
                    byte_count = 0
        finally:
            torch.set_num_threads(thread_count)

    def _group[Key](
        self, items: Iterable[tuple[Key, Tensor]]
    ) -> Iterator[list[tuple[Key, Tensor]]]:
        batch: list[tuple[Key, Tensor]] = []
        for key, image in items:
            if batch and (
                image.shape != batch[0][1].shape or len(batch) == self.get_batch_size(image)
            ):
                yield batch
                batch = []
            batch.append((key, image))
        if batch:
            yield batch

    def _run_batch[Key](self, batch: list[tuple[Key, Tensor]]) -> list[tuple[Key, Tensor]]:
        images = torch.stack([image for _, image in batch]).to(self.device)
        missing = images[:, 0].isnan()
        missing_counts = missing.sum((1, 2)).tolist()
        indices = [i for i, count in enumerate(missing_counts) if count < missing[0].numel()]
        outputs = [images.new_full((1, 1, 1), torch.nan)] * len(batch)
        for index in indices if self.mirror_nodata else []:
            if missing_counts[index]:
                images[index] = mirror_into_nodata(images[index])
        if indices:
            logits = self(images if len(indices) == len(batch) else images[indices])
            # Softmax over a few classes is vectorized only if the pixels are contiguous.
            probabilities = logits.contiguous().softmax(1)
            for index, output in zip(indices, probabilities, strict=True):
                has_nodata = missing_counts[index] and output.ndim == 3
                outputs[index] = (
                    output.masked_fill(missing[index], torch.nan) if has_nodata else output
                )
        return [(key, output) for (key, _), output in zip(batch, outputs, strict=True)]

    def predict_scene(self, image: Tensor, tiler: Tiler, num_classes: int) -> Iterator[Tensor]:
        """Yield the strips of class probabilities of a (C, H, W) scene that is in memory."""
        region = Window(0, 0, *image.shape[1:])
        outputs = self.map(
            tiler.read_tiles(lambda window: image[window.slices], region.size, region)
        )
        yield from tiler.blend((output for _, output in outputs), region.size, region, num_classes)


def wrap_model(model: NormalizedModel) -> Engine:
    """Return an engine that calls `model` itself, in float32 on its own device."""
    return Engine(model, model.mean.device, model.data.is_segmentation and model.data.mirror_nodata)


def create_engine(
    model: NormalizedModel,
    device: torch.device,
    pixel_count: float,
    precision: str = "auto",
    reuse_outputs: bool = False,
) -> Engine:
    """Return the fastest engine for about `pixel_count` pixels. `model` is not modified.

    With `reuse_outputs`, an averaged network runs once on a CPU for inputs that recur.

    Raises:
        InputError: `precision` is unknown, or would make the model inexact.
    """
    if precision not in ("auto", "32", *AUTOCAST_DTYPES):
        raise InputError(f"precision must be auto, 32, bf16 or 16, got {precision!r}")
    release_free_memory()
    model = copy.deepcopy(model).eval()
    is_bundled = bool(model.spec.module_name)
    if is_bundled:
        model = fuse_batch_norm(model)
        nn.Module.to(model, memory_format=torch.channels_last)
    engine = wrap_model(model.to(device))
    network = model.network
    if precision in AUTOCAST_DTYPES and model.spec.exact and not isinstance(network, Symmetrized):
        raise InputError(f"precision must be 32 for {model.name}, which 16 bits would make inexact")
    if precision in AUTOCAST_DTYPES:
        function = partial(_run_with_autocast, model, AUTOCAST_DTYPES[precision])
        return Engine(function, device, engine.mirror_nodata, pad_batches=device.type != "cpu")
    if not (is_bundled and isinstance(network, Symmetrized) and network.mode == "average"):
        return engine
    core = _CoreNetwork(network.module).eval()
    single_pass: Callable[[Tensor], Tensor] = core
    if device.type == "cpu":
        if pixel_count >= MIN_ONNX_PIXELS and (session := load_session(model, core)):
            single_pass = session
            engine = replace(engine, worker_count=torch.get_num_threads())
        single_pass = OutputCache(single_pass) if reuse_outputs else single_pass
    return replace(engine, function=partial(_run_averaged, model, single_pass))


class _CoreNetwork(nn.Module):
    """A network without its final upsampling, which is linear and so can follow the average."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> Tensor:
        return getattr(self.network, "compute_coarse_logits", self.network)(images)


def _run_averaged(
    model: NormalizedModel, function: Callable[[Tensor], Tensor], images: Tensor
) -> Tensor:
    reflections = model.options.get("reflections", False)
    logits = average_over_transforms(function, model.normalize(images), reflections)
    if logits.ndim == 4 and logits.shape[2:] != images.shape[2:]:
        return F.interpolate(logits.contiguous(), images.shape[2:], mode="bilinear")
    return logits


def _run_with_autocast(model: NormalizedModel, dtype: torch.dtype, images: Tensor) -> Tensor:
    with torch.autocast(images.device.type, dtype):
        network = model.network
        if isinstance(network, Symmetrized) and network.mode == "average":
            # Averaging in float32 keeps the logits distinct, where 16 bits would tie many.
            return _run_averaged(model, lambda x: extract_logits(network.module(x)).float(), images)
        return model(images).float()
