"""Auditing a stored run on its test set or on unlabelled images."""

from pathlib import Path

import torch
from torch import Tensor

from lit_rotinv.datasets.formats import RunReader
from lit_rotinv.datasets.image_sources import ResizedSource
from lit_rotinv.datasets.resolution import compute_network_size
from lit_rotinv.errors import check_range, raise_all
from lit_rotinv.evaluation.audit import Audit, audit
from lit_rotinv.hardware import resolve_device
from lit_rotinv.inference.inputs import Input, list_inputs
from lit_rotinv.io.atomic import write_json
from lit_rotinv.io.digests import compute_digest
from lit_rotinv.io.grid import Window
from lit_rotinv.io.parallel import read_all
from lit_rotinv.models.checkpoint import NormalizedModel, load_model

DEFAULT_LIMITS = {"classification": 500, "segmentation": 8}
MAX_SCENE_SIZE = 2560


def audit_run(
    run_dir: Path,
    output_directory: Path,
    images: Path | None = None,
    limit: int | None = None,
    overrides: list[str] | None = None,
    network: str | None = None,
    device: str | None = None,
) -> tuple[Audit, int]:
    """Write `audit.json` and `changes.png`, and return the audit and the number of images.

    Args:
        run_dir: The run.
        output_directory: Where to write.
        images: Unlabelled images. By default the test set, with `overrides`.
        limit: The number of images to use.
        overrides: Options of `fit` that select other labelled data.
        network: The class path of a user's network.
        device: By default a GPU if there is one.
    """
    check_range("limit", limit, 1)
    model = load_model(run_dir, network).to(resolve_device(device))
    limit = limit or DEFAULT_LIMITS[model.data.task]
    labels: list[Tensor] | None = None
    if images:
        samples = _read_unlabeled(model, images, limit, output_directory)
    else:
        from lit_rotinv.training.stored_run import read_test_samples  # Imports Lightning.

        samples, labels = read_test_samples(run_dir, overrides or [], limit, network)
    result = audit(model, samples if model.data.is_segmentation else torch.stack(samples), labels)
    result.save_picture(output_directory / "changes.png")
    summary = {
        key: getattr(result, key) for key in ("changed_percent", "scores", "breaking_layers")
    }
    write_json(output_directory / "audit.json", {"images": len(samples)} | summary)
    return result, len(samples)


def _read_unlabeled(
    model: NormalizedModel, source: Path, limit: int, output_directory: Path
) -> list[Tensor]:
    info = model.data
    inputs, failures = list_inputs([source], output_directory, info.stack_bands, info)
    raise_all(failures)

    def read_image(item: Input) -> Tensor:
        image = RunReader(info).open(item.paths)
        resized = ResizedSource(image, compute_network_size(image, info))
        # The center of a large scene, because the corners of an orthophoto are often nodata.
        size = [min(length, MAX_SCENE_SIZE) for length in resized.grid.size]
        top, left = ((full - part) // 2 for full, part in zip(resized.grid.size, size, strict=True))
        return torch.from_numpy(resized.read(Window(top, left, *size)))

    # A fixed draw from the whole directory, whose first files would all be of one class.
    drawn = sorted(inputs, key=lambda item: compute_digest(item.stem.name))[:limit]
    return read_all(read_image, drawn, "Reading images")
