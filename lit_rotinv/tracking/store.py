"""The MLflow store: `mlflow.db` in the project directory, or the one in MLFLOW_TRACKING_URI."""

import json
import logging
import os
import re
import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import chdir, closing, contextmanager
from pathlib import Path
from typing import Any

import sqlalchemy
from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import (
    Dataset,
    DatasetInput,
    InputTag,
    LoggedModelOutput,
    Metric,
    Param,
    RunTag,
)
from mlflow.exceptions import MlflowException
from sqlalchemy.exc import SQLAlchemyError

from lit_rotinv.errors import InputError
from lit_rotinv.io.atomic import atomic_path
from lit_rotinv.io.digests import compute_digest

DATABASE = "mlflow.db"
ARTIFACTS = "mlartifacts"
# With this tag the UI opens the experiment on its training runs, rather than on GenAI traces.
EXPERIMENT_TAGS = {"mlflow.experimentKind": "custom_model_development"}
logging.getLogger("mlflow").setLevel(logging.ERROR)
logging.getLogger("alembic").setLevel(logging.ERROR)

# A metric's name, value and step.
Point = tuple[str, float, int]


def get_project_root() -> Path:
    """Return the working directory, or the real project if DVC runs in a temporary copy."""
    return Path(os.environ.get("DVC_ROOT", ".")).resolve()


def lock_store(root: Path) -> FileLock:
    """Return the lock of the store in `root`. Two processes that create one at once both crash."""
    return FileLock(root / f".{DATABASE}.lock")


def make_sqlite_uri(path: Path) -> str:
    """Return the URI of a database file, with characters such as ? and % quoted."""
    return sqlalchemy.URL.create("sqlite", database=str(path)).render_as_string()


def get_tracking_uri() -> str:
    """Return MLFLOW_TRACKING_URI, or the URI of the project's own store."""
    return os.environ.get("MLFLOW_TRACKING_URI") or make_sqlite_uri(get_project_root() / DATABASE)


@contextmanager
def translate_errors(uri: str) -> Iterator[None]:
    """Turn failures of the store at `uri` into `InputError`, without any password."""
    try:
        yield
    except (MlflowException, SQLAlchemyError, sqlite3.Error, OSError) as error:
        message = f"the MLflow store at {uri} failed: {error}".splitlines()[0]
        raise InputError(redact_passwords(message)) from None


class Store:
    """The experiment that runs are logged to. Every method raises `InputError` on failure."""

    def __init__(self) -> None:
        self.root = get_project_root()
        self.uri = get_tracking_uri()
        database = None
        if self.uri.startswith("sqlite:"):
            database = Path(sqlalchemy.make_url(self.uri).database or DATABASE).resolve()
            self.uri = make_sqlite_uri(database)
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "lit-rotinv")
        # MLflow's default retries take minutes on a mistyped address.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "3")
        os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
        with translate_errors(self.uri), lock_store(database.parent if database else self.root):
            if database and not database.exists():
                # A store whose creation is interrupted cannot be opened again.
                with atomic_path(database) as temporary_path:
                    MlflowClient(make_sqlite_uri(temporary_path)).search_experiments()
            self.client = MlflowClient(self.uri, self.uri)
            self.experiment_id = self._open_experiment(name, database)

    def _open_experiment(self, name: str, database: Path | None) -> str:
        if experiment := self.client.get_experiment_by_name(name):
            if experiment.lifecycle_stage == "deleted":
                self.client.restore_experiment(experiment.experiment_id)
            for key in EXPERIMENT_TAGS.keys() - experiment.tags.keys():
                self.client.set_experiment_tag(experiment.experiment_id, key, EXPERIMENT_TAGS[key])
            return experiment.experiment_id
        location = (database.parent / ARTIFACTS).as_uri() if database else None
        experiment_id = self.client.create_experiment(name, location, EXPERIMENT_TAGS)
        if database == self.root / DATABASE:
            # MLflow stores an absolute location, which breaks when the project is moved.
            with closing(sqlite3.connect(database, timeout=60)) as connection, connection:
                connection.execute(
                    "UPDATE experiments SET artifact_location = ? WHERE experiment_id = ?",
                    (ARTIFACTS, experiment_id),
                )
        return experiment_id

    def start_run(
        self, name: str, tags: dict[str, str], params: dict[str, Any], run_id: str | None = None
    ) -> str:
        """Reopen the run `run_id` if this store has it, or else create one. Return its id."""
        with translate_errors(self.uri):
            query = f"attributes.run_id = '{run_id}'"
            if run_id and run_id.isalnum() and self.client.search_runs([self.experiment_id], query):
                self.client.update_run(run_id, status="RUNNING")
                return run_id
            new_id: str = self.client.create_run(self.experiment_id, run_name=name).info.run_id
            self.client.log_batch(
                new_id,
                params=[Param(key, redact_passwords(str(value))) for key, value in params.items()],
                tags=[RunTag(key, value) for key, value in tags.items()],
            )
            return new_id

    def get_last_steps(self, run_id: str) -> dict[str, int]:
        """Return the latest step of each metric of a run, by its sanitized name."""
        with translate_errors(self.uri):
            return {
                name: max(metric.step for metric in self.client.get_metric_history(run_id, name))
                for name in self.client.get_run(run_id).data.metrics
            }

    def log_metrics(self, run_id: str, points: Sequence[Point]) -> None:
        now = int(time.time() * 1000)
        metrics = [
            Metric(sanitize_metric_name(key), value, now, step) for key, value, step in points
        ]
        with translate_errors(self.uri):
            self.client.log_batch(run_id, metrics)

    def log_files(self, run_id: str, paths: list[Path], subdirectory: str | None = None) -> None:
        absolute_paths = [str(path.resolve()) for path in paths]
        with translate_errors(self.uri), chdir(self.root):
            for path in absolute_paths:
                self.client.log_artifact(run_id, path, subdirectory)

    def log_table(self, run_id: str, name: str, columns: dict[str, list[Any]]) -> None:
        """Log a table that the UI renders, unless it exists: MLflow would append to it."""
        with translate_errors(self.uri), chdir(self.root):
            if name not in [file.path for file in self.client.list_artifacts(run_id)]:
                self.client.log_table(run_id, columns, name)

    def log_dataset(
        self, run_id: str, name: str, digest: str, location: str, profile: dict[str, Any]
    ) -> None:
        """Fill the UI's Dataset column."""
        source = json.dumps({"uri": location})
        dataset = Dataset(name, digest, "local", source, profile=json.dumps(profile))
        tags = [InputTag("mlflow.data.context", "training")]
        with translate_errors(self.uri):
            self.client.log_inputs(run_id, [DatasetInput(dataset, tags)])

    def log_model(self, run_id: str, directory: Path, step: int) -> None:
        """Log a saved MLflow model as the run's output `model`."""
        with translate_errors(self.uri), chdir(self.root):
            model_id = self.client.create_logged_model(self.experiment_id, "model", run_id).model_id
            self.client.log_model_artifacts(model_id, str(directory))
            self.client.finalize_logged_model(model_id, "READY")
            self.client.log_outputs(run_id, [LoggedModelOutput(model_id, step)])

    def finish_run(self, run_id: str, status: str) -> None:
        with translate_errors(self.uri):
            self.client.set_terminated(run_id, status)


def sanitize_metric_name(name: str) -> str:
    """Return `name` in the characters that MLflow allows. A changed name gets a digest."""
    safe = "/".join(re.sub(r"[^\w\- ]", "_", part) or "_" for part in name.split("/"))[:200]
    return name if safe == name else f"{safe}_{compute_digest(name)[:4]}"


def redact_passwords(text: str) -> str:
    """Replace the password in each URL of `text`."""
    return re.sub(r"(://[^/:\s]*:)\S*@", r"\1***@", text)
