"""Loading a model from a run directory, a checkpoint, or an MLflow URI."""

import tempfile
from contextlib import chdir
from pathlib import Path
from typing import Any

from torch import nn

from lit_rotinv.errors import InputError
from lit_rotinv.models.checkpoint import NormalizedModel, load_model


def load(run: str | Path, network: nn.Module | str | None = None) -> NormalizedModel:
    """Return a run's best model, in eval mode on the CPU. No code that the run names is imported.

    Args:
        run: A run directory, a checkpoint file, `runs:/<id>` or `models:/<name>/<version>`.
        network: For a run of your own network: an instance to load the weights into, or the
            class path that it was trained under.

    Returns:
        A module that maps physical pixel values (N, C, H, W), as floats with NaN at nodata, to
        logits. Its `data` attribute describes the classes and the preprocessing.

    Raises:
        InputError: There is no such run, it is corrupt, or it needs a `network`.
    """
    if not str(run).startswith(("runs:/", "models:/")):
        return load_model(run, network)
    with tempfile.TemporaryDirectory() as scratch:
        return load_model(_download_checkpoint(str(run), scratch), network)


def _download_checkpoint(uri: str, directory: str) -> Path:
    import mlflow  # Slow to import, and a run directory does not need it.

    from lit_rotinv.tracking.store import (
        DATABASE,
        get_project_root,
        get_tracking_uri,
        make_sqlite_uri,
        translate_errors,
    )

    tracking_uri = get_tracking_uri()
    database = get_project_root() / DATABASE
    if tracking_uri == make_sqlite_uri(database) and not database.exists():
        raise InputError(f"{uri}: there is no {database}, and MLFLOW_TRACKING_URI is not set")
    client = mlflow.MlflowClient(tracking_uri, tracking_uri)
    # Artifact locations in the project's own store are relative to it.
    with translate_errors(tracking_uri), chdir(get_project_root()):
        run_id = _find_run_id(client, uri)
        if not run_id:
            raise InputError(f"{uri}: has no version that was registered from a run of lit-rotinv")
        return Path(client.download_artifacts(run_id, "best.ckpt", directory))


def _find_run_id(client: Any, uri: str) -> str | None:
    scheme, _, path = uri.partition(":/")
    name, _, version = path.strip("/").partition("/")
    if scheme == "runs":
        return name
    if "@" in name:
        return client.get_model_version_by_alias(*name.split("@", 1)).run_id
    if version == "latest":
        versions = client.get_registered_model(name).latest_versions
        return max(versions, key=lambda entry: int(entry.version)).run_id if versions else None
    if version:
        return client.get_model_version(name, version).run_id
    return client.get_logged_model(name).source_run_id
