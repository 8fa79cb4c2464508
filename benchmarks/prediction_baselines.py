"""Test-time augmentation with ttach, at the fastest settings for this machine."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import rasterio
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from benchmarks.timing import DEVICE, Workload, list_native_dtypes, measure_seconds
from lit_rotinv.datasets.info import DataInfo

TILE_SIZE = 512
STRIDE = 32
TILE_BATCH_SIZE = 1 if DEVICE.type == "cpu" else 8
IMAGE_BATCH_SIZE = 16 if DEVICE.type == "cpu" else 256
# On a CPU, loader processes would compete with the network for the cores.
WORKER_COUNT = 0 if DEVICE.type == "cpu" else 4


class _ChannelsLast(nn.Module):
    """Restores the channels-last format, which ttach's rotations do not keep."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> Tensor:
        return self.network(images.contiguous(memory_format=torch.channels_last))


class ImageFiles(Dataset[Tensor]):
    """Decodes, resizes and normalizes RGB image files."""

    def __init__(self, paths: Sequence[Path], info: DataInfo) -> None:
        self.paths = paths
        self.size = info.image_size or info.crop_size
        self.mean = torch.tensor(info.mean)[:, None, None]
        self.std = torch.tensor(info.std)[:, None, None]

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Tensor:
        with Image.open(self.paths[index]) as image:
            pixels = np.array(image.resize((self.size, self.size)))
        return (torch.from_numpy(pixels).permute(2, 0, 1) - self.mean) / self.std


def read_tile_batches(scene: Path, band_count: int) -> list[Tensor]:
    """Return a scene as batches of tiles without overlap. Edge tiles are padded to the stride."""
    with rasterio.open(scene) as file:
        image = torch.from_numpy(file.read()[:band_count].astype(np.float32))
    image = (image - image.mean()) / image.std()
    image = F.pad(image, (0, -image.shape[2] % STRIDE, 0, -image.shape[1] % STRIDE))
    by_shape: dict[torch.Size, list[Tensor]] = {}
    for strip in image.split(TILE_SIZE, 1):
        for tile in strip.split(TILE_SIZE, 2):
            by_shape.setdefault(tile.shape, []).append(tile)
    return [
        batch.contiguous(memory_format=torch.channels_last)
        for tiles in by_shape.values()
        for batch in torch.stack(tiles).split(TILE_BATCH_SIZE)
    ]


def create_image_loader(paths: Sequence[Path], info: DataInfo) -> DataLoader[Tensor]:
    return DataLoader(ImageFiles(paths, info), IMAGE_BATCH_SIZE, num_workers=WORKER_COUNT)


@torch.inference_mode()
def _predict_classes(
    function: Callable[[Tensor], Tensor], batches: Iterable[Tensor], dtype: torch.dtype
) -> list[Tensor]:
    with torch.autocast(DEVICE.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
        return [function(batch.to(DEVICE)).max(1).indices.byte().cpu() for batch in batches]


def make_ttach_workload(
    network: nn.Module, batches: Iterable[Tensor], is_segmentation: bool
) -> tuple[str, Workload]:
    """Return the fastest dtype's name, and a warm workload of four rotations of all `batches`."""
    import ttach

    wrapper = ttach.SegmentationTTAWrapper if is_segmentation else ttach.ClassificationTTAWrapper
    transforms = ttach.Compose([ttach.Rotate90([0, 90, 180, 270])])
    model = wrapper(_ChannelsLast(network), transforms).eval()
    model.to(DEVICE, memory_format=torch.channels_last)
    sample = [next(iter(batches))]
    dtypes = list_native_dtypes()
    seconds = {
        name: min(
            measure_seconds(partial(_predict_classes, model, sample, dtype)) for _ in range(2)
        )
        for name, dtype in dtypes.items()
    }
    fastest = min(seconds, key=seconds.__getitem__)
    return fastest, partial(_predict_classes, model, batches, dtypes[fastest])
