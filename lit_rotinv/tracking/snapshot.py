"""Sharing runs through DVC. Live runs stay out of tracked directories, where DVC deletes them."""

import logging
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

from lit_rotinv.errors import InputError
from lit_rotinv.io.atomic import atomic_path
from lit_rotinv.tracking.store import ARTIFACTS, DATABASE, get_project_root, lock_store

log = logging.getLogger(__name__)
SNAPSHOT = "mlruns"
RUN_TABLES = ("params", "metrics", "latest_metrics", "tags")
LINKED_TABLES = (
    "experiment_tags", "datasets", "inputs", "input_tags", "logged_models", "logged_model_params",
    "logged_model_tags", "registered_models", "registered_model_tags", "model_versions",
)  # fmt: skip


def restore_snapshot() -> int:
    """Add the snapshot's runs to the live store, and return how many were new to it."""
    root = get_project_root()
    snapshot = root / SNAPSHOT / DATABASE
    live = root / DATABASE
    if not snapshot.is_file():
        raise InputError(f"{snapshot}: missing; fetch it with `dvc pull {SNAPSHOT}.dvc`")
    with lock_store(root):
        _copy_artifacts(root / SNAPSHOT, root)
        if live.exists():
            return _merge_database(snapshot, live)
        return _copy_database(snapshot, live)


def publish_snapshot() -> int:
    """Copy the live store into the snapshot and `dvc add` that. Returns the number of runs."""
    root = get_project_root()
    if os.environ.get("MLFLOW_TRACKING_URI"):
        raise InputError(
            "MLFLOW_TRACKING_URI is set: those runs are shared by their server already"
        )
    if not (root / ".dvc").is_dir():
        raise InputError(f"{root}: not the root of a DVC project; run `dvc init` here first")
    if (root / SNAPSHOT / DATABASE).is_file():
        # A colleague's runs that were pulled must not drop out of the new snapshot.
        restore_snapshot()
    if not (root / DATABASE).is_file():
        raise InputError(f"{root / DATABASE}: missing, so there are no runs to publish")
    with lock_store(root):
        _copy_artifacts(root, root / SNAPSHOT)
        count = _copy_database(root / DATABASE, root / SNAPSHOT / DATABASE)
    if subprocess.run([sys.executable, "-m", "dvc", "add", "-q", SNAPSHOT], cwd=root).returncode:
        raise InputError(f"`dvc add {SNAPSHOT}` failed; run it in {root} to see why")
    return count


def _copy_artifacts(source: Path, target: Path) -> None:
    for path in (source / ARTIFACTS).rglob("*"):
        copy = target / path.relative_to(source)
        if path.is_file() and not path.is_symlink() and not copy.exists():
            with atomic_path(copy) as temporary_path:
                shutil.copyfile(path, temporary_path)


def _copy_database(source: Path, target: Path) -> int:
    with (
        atomic_path(target) as temporary_path,
        closing(sqlite3.connect(source, timeout=60)) as original,
        closing(sqlite3.connect(temporary_path)) as copy,
    ):
        original.backup(copy)
        # MLflow's own default experiment holds this machine's path.
        with copy:
            copy.execute(
                "UPDATE experiments SET artifact_location = ? WHERE name = 'Default'", [ARTIFACTS]
            )
        return int(copy.execute("SELECT count(*) FROM runs").fetchone()[0])


def _merge_database(snapshot: Path, live: Path) -> int:
    with closing(sqlite3.connect(live, timeout=60)) as database, database:
        database.execute("ATTACH ? AS snapshot", [str(snapshot)])

        def insert_rows(table: str, condition: str = "TRUE") -> int:
            """Copy the columns that both stores have; the snapshot may be of another MLflow."""
            query = "SELECT name FROM pragma_table_info(?, ?)"
            available = database.execute(query, [table, "snapshot"]).fetchall()
            names = [row[0] for row in database.execute(query, [table, "main"]) if row in available]
            columns = {f'"{name}"': f'"{name}"' for name in names if name != "experiment_id"}
            if "experiment_id" in names and table != "experiments":
                # The same experiment may have another id in each store.
                columns["experiment_id"] = (
                    "(SELECT live.experiment_id FROM main.experiments live "
                    "JOIN snapshot.experiments published USING (name) "
                    "WHERE published.experiment_id = source.experiment_id)"
                )
            if not columns:
                return 0
            return database.execute(
                f"INSERT OR IGNORE INTO main.{table} ({', '.join(columns)}) "
                f"SELECT {', '.join(columns.values())} FROM snapshot.{table} source "
                f"WHERE {condition}"
            ).rowcount

        insert_rows("experiments", "name NOT IN (SELECT name FROM main.experiments)")
        is_new = "run_uuid NOT IN (SELECT run_uuid FROM main.runs)"
        for table in RUN_TABLES:
            insert_rows(table, is_new)
        for table in LINKED_TABLES:
            insert_rows(table)
        # Each store numbers the versions of a registered model itself, and the live one wins.
        is_same_version = (
            "(name, version) IN (SELECT name, version FROM main.model_versions "
            "JOIN snapshot.model_versions USING (name, version, source))"
        )
        for table in ("model_version_tags", "registered_model_aliases"):
            insert_rows(table, is_same_version)
        query = f"SELECT name, version FROM snapshot.model_versions WHERE NOT {is_same_version}"
        for name, version in database.execute(query):
            log.warning("Kept this store's version %s of the model %s.", version, name)
        # A data set that both stores know has another id in each.
        database.execute(
            "UPDATE OR IGNORE main.inputs SET source_id = (SELECT live.dataset_uuid "
            "FROM main.datasets live JOIN snapshot.datasets published USING (name, digest) "
            "WHERE published.dataset_uuid = source_id) WHERE source_id IN (SELECT dataset_uuid "
            "FROM snapshot.datasets EXCEPT SELECT dataset_uuid FROM main.datasets)"
        )
        return insert_rows("runs", is_new)
