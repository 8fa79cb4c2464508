"""Generated rasters, images and runs for the prediction benchmark."""

import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
import torch
from numpy.typing import NDArray
from PIL import Image

from data_modules.scenes.synthetic import draw_scene
from lit_rotinv.datasets.classes import generate_colors
from lit_rotinv.datasets.info import DataInfo
from lit_rotinv.models.checkpoint import NormalizedModel
from lit_rotinv.models.registry import get_model_spec

NUM_CLASSES = 7
TRAINING_SCENE_COUNT = 8
TRAINING_SCENE_SIZE = 128


def run_python(checkout: Path, directory: Path, *arguments: object) -> str:
    """Run Python in `directory` with the packages of `checkout`, and return its output."""
    process = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=directory,
        env=os.environ | {"PYTHONPATH": str(checkout)},
        capture_output=True,
        text=True,
    )
    if process.returncode:
        raise RuntimeError(f"{process.args} exited with {process.returncode}:\n{process.stderr}")
    return process.stdout


def write_scene(path: Path, size: int) -> Path:
    """Write a tiled, compressed RGB GeoTIFF of `size` × `size` pixels."""
    transform = rasterio.Affine(0.5, 0, 5e5, 0, -0.5, 6e6)
    with rasterio.open(
        path, "w", "GTiff", size, size, 3, "EPSG:32633", transform, "uint8",
        tiled=True, compress="deflate",
    ) as file:  # fmt: skip
        file.write(draw_scene(0, size)[0].transpose(2, 0, 1))
    return path


def _write_image(path: Path, pixels: NDArray[np.uint8]) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)
    return path


def write_images(directory: Path, count: int, size: int) -> list[Path]:
    """Write `count` random crops of a generated scene as JPEG files."""
    scene = draw_scene(1, max(512, size))[0]
    corners = np.random.default_rng(0).integers(len(scene) - size + 1, size=(count, 2))
    return [
        _write_image(directory / f"{index:06}.jpg", scene[top : top + size, left : left + size])
        for index, (top, left) in enumerate(corners)
    ]


def write_random_run(directory: Path, name: str, **fields: Any) -> Path:
    """Write a checkpoint of the model `name` with random weights, and these `DataInfo` fields."""
    info = DataInfo(
        name="generated",
        task=get_model_spec(name).task,
        classes=[f"class_{index}" for index in range(NUM_CLASSES)],
        class_counts=[1] * NUM_CLASSES,
        mean=[110.0] * 3,
        std=[50.0] * 3,
        value_range=[0.0, 255.0],
        sizes={"train": 1, "val": 1, "test": 1},
        fingerprint="generated",
        stored_bands=[3],
        colours=[list(color) for color in generate_colors(NUM_CLASSES)],
        **fields,
    )
    model = NormalizedModel(name, {}, info, load_pretrained=False)
    directory.mkdir()
    checkpoint = {"rotinv": model.get_metadata(), "state_dict": model.state_dict()}
    torch.save(checkpoint, directory / "best.ckpt")
    return directory


def train_baseline_run(checkout: Path, directory: Path) -> Path:
    """Train `unet_pretrained` from random weights for one step with `checkout`."""
    rng = np.random.default_rng(0)
    for index in range(TRAINING_SCENE_COUNT):
        image = draw_scene(index, TRAINING_SCENE_SIZE)[0]
        mask = rng.integers(NUM_CLASSES, size=image.shape[:2], dtype=np.uint8)
        _write_image(directory / "scenes" / "images" / f"{index}.png", image)
        _write_image(directory / "scenes" / "masks" / f"{index}.png", mask)
    arguments = """-m lit_rotinv fit -c unet_pretrained -c mask_folder --data.root=scenes
        --run_dir=unet --model.options.pretrained=false --model.sweep_size=1 --data.batch_size=2
        --trainer.max_steps=1"""
    run_python(checkout, directory, *arguments.split())
    return directory / "unet"
