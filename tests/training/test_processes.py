"""Signals and several processes, through the real command."""

import os
import signal
import sys
from configparser import ConfigParser
from pathlib import Path

import pytest
import torch
from forked_cli import ForkedCommand
from helpers import DIGITS, ROOT, SCENES, read_json, run_cli, run_subprocess
from mlflow import MlflowClient

# Two processes need no second GPU there, and its arithmetic repeats to the last bit.
ON_CPU = "--trainer.accelerator=cpu"
EPOCH_COUNT = 12


def check_scores_match_one_process(run):
    run_cli("test", run, "--out=scores.json", ON_CPU)
    assert read_json("scores.json").items() <= read_json(Path(run, "metrics.json")).items()


@pytest.mark.parametrize(("devices", "optimizer"), [(1, "adamw"), (2, "muon")])
def test_stopped_run_resumes_to_weights_of_uninterrupted_run(project, devices, optimizer):
    arguments = ["fit", *DIGITS, ON_CPU, f"--trainer.max_epochs={EPOCH_COUNT}"]
    arguments += ["--data.distortion=1", f"--trainer.devices={devices}"]
    arguments += [f"--model.optimizer={optimizer}", "--run_dir"]
    statuses = {signal.SIGTERM: 143, signal.SIGKILL: -9, signal.SIGINT: 130}
    for number, expected in statuses.items():
        command = ForkedCommand(*arguments, "runs/stopped")
        assert command.signal_after_checkpoint(Path("runs/stopped/last.ckpt"), number) == expected
        assert not Path("runs/stopped/metrics.json").exists()
    run_id = read_json("runs/stopped/run.json")["mlflow_run"]
    assert "Resuming" in ForkedCommand(*arguments, "runs/stopped").wait()
    ForkedCommand(*arguments, "runs/whole").wait()
    for name in ("last.ckpt", "best.ckpt"):
        stopped, whole = (
            torch.load(f"runs/{run}/{name}")["state_dict"] for run in ("stopped", "whole")
        )
        torch.testing.assert_close(stopped, whole, rtol=0, atol=0)
    check_scores_match_one_process("runs/whole")
    client = MlflowClient(f"sqlite:///{project}/mlflow.db")
    assert len(client.search_runs(["1"])) == 4
    assert client.get_run(run_id).info.status == "FINISHED"
    steps = sorted(point.step for point in client.get_metric_history(run_id, "train/loss"))
    assert steps == [epoch * 10 // devices for epoch in range(1, EPOCH_COUNT + 1)]


def test_two_processes_score_as_one_and_create_one_run(project):
    # Three test scenes do not divide between two processes, and one gets no validation scene.
    options = ("--data.split_seed=1", "--data.val_fraction=0.05", "--trainer.devices=2", ON_CPU)
    ForkedCommand("fit", *SCENES, *options).wait()
    (run,) = Path("runs").glob("*seed0")
    check_scores_match_one_process(run)
    assert len(MlflowClient(f"sqlite:///{project}/mlflow.db").search_runs(["1"])) == 3


def test_four_jobs_on_new_store_all_finish(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for job in [ForkedCommand("fit", *DIGITS, ON_CPU, "--trainer.max_steps=1") for _ in range(4)]:
        job.wait()
    runs = MlflowClient(f"sqlite:///{tmp_path}/mlflow.db").search_runs(["1"])
    assert [run.info.status for run in runs] == ["FINISHED"] * 4
    assert len(list(tmp_path.glob("runs/*/metrics.json"))) == 4


def test_fit_and_report_repeat_scores_without_sockets_or_warnings(project):
    code = f"""
import os, sys
def reject(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        print(event, arguments, flush=True)
        os._exit(3)
sys.addaudithook(reject)
from lit_rotinv.cli import main
assert not main(["fit", *{SCENES}, "--data.rotation=any_angle", "--trainer.max_steps=1"])
assert not main(["fit", "-c", "runs/digits/config.yaml", "--run_dir=runs/again"])
assert not main(["report", "runs", "--tables_only"])
print(os.environ["MLFLOW_DISABLE_TELEMETRY"], os.environ["NO_ALBUMENTATIONS_UPDATE"])
"""
    # MLflow keeps quiet by itself under CI and pytest, so their variables are left out too.
    environment = {name: os.environ[name] for name in ("PATH", "OMP_NUM_THREADS", "XDG_CACHE_HOME")}
    process = run_subprocess(sys.executable, "-c", code, env=environment)
    assert process.stdout.endswith("true 1\n") and "nin_ring" in process.stdout
    assert "leak" not in process.stderr and "warn" not in process.stderr.lower()
    first, second = (read_json(f"runs/{name}/metrics.json") for name in ("digits", "again"))
    assert first | {"train/seconds": 0} == second | {"train/seconds": 0}
    dvc = ConfigParser()
    dvc.read(ROOT / ".dvc/config")
    assert dvc["core"]["analytics"] == dvc["core"]["check_update"] == "false"
