import contextlib
import io
import json
import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import rasterio
from PIL import Image

from lit_rotinv.cli import main
from lit_rotinv.hardware import full_precision

ROOT = Path(__file__).parent.parent
COMMAND = [sys.executable, "-m", "lit_rotinv"]
SMALL = "--model.sweep_size 2 --trainer.precision 32"
DIGITS = f"""-c nin_ring -c digits --data.train_size 320 --model.options.width 0.08
    --trainer.max_epochs 4 {SMALL}""".split()
SCENES = f"""-c unet_ring -c synthetic_scenes --data.scenes 12 --data.scene_size 64
    --data.test_fraction 0.25 --data.crop_size 32 --data.epoch_steps 20 --model.options.width 8
    --model.options.depth 2 --model.lr 0.01 --trainer.max_epochs 2 {SMALL}""".split()


def run_cli(*arguments, fails=False):
    """Run a command in this process, and return what it printed."""
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        status = main([str(argument) for argument in arguments])
    assert bool(status) == fails, output.getvalue()
    return output.getvalue()


def run_subprocess(*command, **options):
    process = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, timeout=400, **options
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return process


def signal_after_checkpoint(command, run, number):
    """Signal `command` after the next checkpoint of `run`, and wait for all its processes."""
    checkpoint = Path(run, "last.ckpt")
    before = checkpoint.stat().st_ino if checkpoint.exists() else None
    # A suite that was started in the background would pass on its ignored SIGINT.
    reset_sigint_handler = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, preexec_fn=reset_sigint_handler, start_new_session=True
    ) as process:
        while process.poll() is None and (
            not checkpoint.exists() or checkpoint.stat().st_ino == before
        ):
            time.sleep(0.005)
        # A terminal sends Ctrl-C to the whole group.
        (os.killpg if number == signal.SIGINT else os.kill)(process.pid, number)
        # The pipe stays open for as long as any child lives.
        process.communicate(timeout=60)
    return process.returncode


def read_json(path):
    return json.loads(Path(path).read_text())


def rotate_90(x, count=1):
    return x.rot90(count, (-2, -1))


def compute_rotation_error(model, images):
    """The largest change under a right angle, relative to the spread of the outputs."""
    with full_precision(images.device):
        upright = model(images)
        rotated = [model(rotate_90(images, q)) for q in (1, 2, 3)]
    if upright.ndim == 4:
        rotated = [rotate_90(output, -q) for q, output in enumerate(rotated, 1)]
    return max(float((output - upright).abs().max()) for output in rotated) / float(upright.std())


def write_image(path, pixels, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.ascontiguousarray(pixels)).save(path, **options)
    return Path(path)


def write_tiff(path, bands, pixel_size=None, names=None, origin=(5e5, 6e6), **options):
    """A TIFF of (bands, height, width), georeferenced if `pixel_size` is given."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    if pixel_size:
        options |= {
            "crs": "EPSG:32633",
            "transform": rasterio.Affine(pixel_size, 0, origin[0], 0, -pixel_size, origin[1]),
        }
    count, height, width = bands.shape
    with rasterio.open(
        path, "w", "GTiff", width, height, count, dtype=bands.dtype, **options
    ) as file:
        file.write(bands)
        if names:
            file.descriptions = names
    return Path(path)


def read_band(path):
    with rasterio.open(path) as file:
        return file.read(1)
