"""What a run records in MLflow, and where."""

import shutil
import socket
import sys
from pathlib import Path

import mlflow
import pytest
import torch
from helpers import DIGITS, read_json, run_cli
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

import lit_rotinv
from lit_rotinv.errors import InputError
from lit_rotinv.tracking import logger
from lit_rotinv.tracking.store import Store


@pytest.fixture
def client(project):
    uri = f"sqlite:///{project}/mlflow.db"
    return MlflowClient(uri, uri)


def get_run_id(name):
    return read_json(f"runs/{name}/run.json")["mlflow_run"]


def list_steps(client, run_id, key):
    return sorted(point.step for point in client.get_metric_history(run_id, key))


def test_store_holds_run_after_project_has_moved(client):
    run_id = get_run_id("digits")
    run = client.get_run(run_id)
    assert run.info.status == "FINISHED"
    assert run.info.run_name == "nin_ring width=0.08 · digits 320 · seed 0"
    assert run.data.params["data.train_size"] == "320"
    assert len(run.data.tags["data_fingerprint"]) == 16
    assert list_steps(client, run_id, "train/loss") == [10, 20, 30, 40]
    assert list_steps(client, run_id, "train/loss_step") == list(range(1, 41))
    metrics = read_json("runs/digits/metrics.json")
    assert run.data.metrics["test/accuracy"] == metrics["test/accuracy"]
    assert not Path(run.info.artifact_uri).is_absolute()
    names = {file.path for file in client.list_artifacts(run_id)}
    assert {"best.ckpt", "config.yaml", "rotation_drop.json"} <= names
    tags = client.get_experiment(run.info.experiment_id).tags
    assert tags["mlflow.experimentKind"] == "custom_model_development"


@pytest.mark.parametrize(
    ("name", "key", "steps"),
    [("digits", "val/recall/7", [10, 20, 30, 40]), ("scenes", "val/iou/water", [20, 40])],
)
def test_run_has_dataset_class_scores_and_sample_predictions(client, name, key, steps):
    run_id = get_run_id(name)
    data = read_json(f"runs/{name}/run.json")["data"]
    (entry,) = client.get_run(run_id).inputs.dataset_inputs
    assert (entry.dataset.name, entry.dataset.digest) == (data["name"], data["fingerprint"])
    assert list_steps(client, run_id, key) == steps
    names = [file.path for file in client.list_artifacts(run_id, "predictions")]
    assert "predictions/step_0000040.png" in names


@pytest.mark.parametrize("name", ["digits", "scenes"])
def test_logged_model_has_signature_and_loads_as_pyfunc(client, monkeypatch, name):
    # MLflow adds the model's copy of the package to the path.
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (output,) = client.get_run(get_run_id(name)).outputs.model_outputs
    served = mlflow.pyfunc.load_model(client.get_logged_model(output.model_id).artifact_location)
    assert served.metadata.signature.inputs.input_names() == ["images"]
    model = lit_rotinv.load(f"runs/{name}")
    images = 255 * torch.rand(2, len(model.mean), *[model.data.image_size or 32] * 2)
    logits = served.predict({"images": images.numpy()})["logits"]
    torch.testing.assert_close(torch.from_numpy(logits), model(images), atol=1e-4, rtol=1e-4)


def test_load_takes_mlflow_uris(client):
    run_id = get_run_id("digits")
    expected = lit_rotinv.load("runs/digits").state_dict()
    (output,) = client.get_run(run_id).outputs.model_outputs
    client.create_registered_model("digits")
    # The UI registers a logged model by its id alone.
    client.create_model_version("digits", f"models:/{output.model_id}", model_id=output.model_id)
    client.set_registered_model_alias("digits", "best", "1")
    for name in ("digits/1", "digits/latest", "digits@best", output.model_id):
        torch.testing.assert_close(lit_rotinv.load(f"models:/{name}").state_dict(), expected)
    shutil.rmtree("runs")
    torch.testing.assert_close(lit_rotinv.load(f"runs:/{run_id}").state_dict(), expected)
    client.create_registered_model("empty")
    for uri in ("runs:/0123", "models:/digits/2", "models:/other/1", "models:/empty/latest"):
        with pytest.raises(InputError):
            lit_rotinv.load(uri)


def test_table_is_logged_once_and_metric_keys_stay_distinct(project):
    store = Store()
    run_id = store.start_run("run", {}, {})
    for _ in range(2):
        store.log_table(run_id, "table.json", {"a": [1]})
    assert read_json(f"mlartifacts/{run_id}/artifacts/table.json")["data"] == [[1]]
    names = ["<2 m", ">2 m", "_2 m", "water@sea", "a/../b", "a/", "forêt"]
    store.log_metrics(run_id, [(f"test/iou/{name}", i, 0) for i, name in enumerate(names)])
    metrics = store.client.get_run(run_id).data.metrics
    assert sorted(metrics.values()) == list(range(len(names)))
    assert metrics["test/iou/_2 m"] == 2


def test_project_path_with_url_characters(tmp_path, monkeypatch):
    directory = tmp_path / "why? a%20b"
    directory.mkdir()
    monkeypatch.chdir(directory)
    run_cli("fit", *DIGITS, "--trainer.max_steps=1", "--run_dir=runs/a")
    assert list(tmp_path.iterdir()) == [directory]
    assert {path.name for path in directory.glob("[!.]*")} == {"mlflow.db", "mlartifacts", "runs"}
    assert lit_rotinv.load(f"runs:/{get_run_id('a')}").name == "nin_ring"


def test_sqlite_tracking_uri_keeps_artifacts_next_to_database(project, monkeypatch):
    Path("store").mkdir()
    shutil.move("mlflow.db", "store/other.db")
    shutil.rmtree("mlartifacts")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///store/other.db")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "other")
    run_cli("fit", *DIGITS, "--trainer.max_steps=1", "--run_dir=runs/a")
    assert Path("store/mlartifacts", get_run_id("a"), "artifacts/best.ckpt").exists()
    assert {path.name for path in project.glob("[!.]*")} == {"runs", "store"}
    assert lit_rotinv.load(f"runs:/{get_run_id('a')}").name == "nin_ring"


@pytest.mark.parametrize("failure_count", [2, 1000])
def test_tracking_outage_loses_no_training_or_metrics(client, monkeypatch, failure_count):
    log_batch = MlflowClient.log_batch
    failures = list(range(failure_count))

    def log_batch_with_outage(self, run_id, metrics=(), **options):
        if metrics and failures:
            failures.pop()
            raise MlflowException("503 Service Unavailable")
        return log_batch(self, run_id, metrics, **options)

    monkeypatch.setattr(MlflowClient, "log_batch", log_batch_with_outage)
    monkeypatch.setattr(logger, "RETRY_INTERVAL_SECONDS", 0)
    arguments = ("fit", *DIGITS, "--run_dir=runs/a")
    assert "Training continues" in run_cli(*arguments)
    weights = (lit_rotinv.load(f"runs/{name}").state_dict() for name in ("a", "digits"))
    torch.testing.assert_close(*weights)
    if failures:
        assert client.get_run(get_run_id("a")).info.status != "FINISHED"
        failures.clear()
        assert "finished already" in run_cli(*arguments)
    assert client.get_run(get_run_id("a")).info.status == "FINISHED"
    assert list_steps(client, get_run_id("a"), "train/loss_step") == list(range(1, 41))
    assert not Path("runs/a/unsent.json").exists()


def test_unreachable_server_is_reported_without_password(project, monkeypatch):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        port = not_listening.getsockname()[1]
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:hunter2@127.0.0.1:{port}")
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        options = ("--run_dir=runs/digits", "--overwrite", "--model.lr=0.1")
        output = run_cli("fit", *DIGITS, *options, fails=True)
    assert f"127.0.0.1:{port}" in output and "hunter2" not in output
    assert Path("runs/digits/metrics.json").exists()
