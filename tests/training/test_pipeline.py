"""Profiles, sweeps and the DVC pipeline."""

import json
import os
import shutil
import signal
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import yaml
from helpers import (
    DIGITS,
    ROOT,
    read_json,
    run_cli,
    run_subprocess,
    signal_after_checkpoint,
    write_image,
)
from mlflow import MlflowClient

import lit_rotinv
from lit_rotinv import presets
from lit_rotinv.models.registry import create_model, resolve_options
from lit_rotinv.presets import list_presets
from lit_rotinv.tracking import code_fingerprint
from lit_rotinv.training.config import TrainingConfig
from lit_rotinv.training.sweep import Sweep, expand_profile

DVC = (sys.executable, "-m", "dvc")
TINY_SETTINGS = {"data.train_size": 64, "model.sweep_size": 0, "model.options.width": 0.05}


@pytest.fixture(autouse=True)
def isolate_dvc(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("DVC_NO_ANALYTICS", "1")
    monkeypatch.setenv("DVC_SITE_CACHE_DIR", str(tmp_path_factory.mktemp("dvc")))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")


def init_dvc(directory):
    run_subprocess("git", "init", cwd=directory)
    (directory / ".dvc").mkdir()
    for name in ("config", ".gitignore"):
        shutil.copy(ROOT / ".dvc" / name, directory / ".dvc")


def write_yaml(path, content):
    Path(path).write_text(yaml.safe_dump(content))


def append_text(path, text):
    with Path(path).open("a") as file:
        file.write(text)


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """The working directory is a copy of the project's code and pipeline."""
    monkeypatch.chdir(tmp_path)
    for name in ("conf", "lit_rotinv", "data_modules"):
        shutil.copytree(ROOT / name, name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("params.yaml", "dvc.yaml", ".gitignore", ".dvcignore", ".python-version"):
        shutil.copy(ROOT / name, name)
    Path("data").mkdir()
    shutil.copy(ROOT / "data/.gitkeep", "data")
    return tmp_path


@pytest.mark.parametrize("profile", list_presets("profile"))
def test_every_experiment_parses_and_has_stage(profile):
    stages = yaml.safe_load((ROOT / "dvc.yaml").read_text())["stages"].values()
    staged = [model for stage in stages for model in stage.get("matrix", {}).get("model", [])]
    assert sorted(staged) == sorted(list_presets("model"))
    content = yaml.safe_load(list_presets("profile")[profile].read_text())
    runs = list(expand_profile(content, Path("data")))
    assert len({run[:2] for run in runs}) == len(runs)
    assert {run.model for run in runs} <= set(staged)
    for run in {run.name.split("-")[0]: run for run in runs}.values():
        options = resolve_options(run.model, TrainingConfig(run.arguments).task.options)
        offline = {"pretrained": False} if "pretrained" in options else {}
        assert list(create_model(run.model, 3, 2, **options | offline).parameters())


def test_plans_change_only_with_their_dependencies(checkout, monkeypatch):
    monkeypatch.setattr(code_fingerprint, "PACKAGE_DIRECTORY", checkout / "lit_rotinv")
    monkeypatch.setattr(presets, "CONF_DIRECTORY", checkout / "conf")
    profile = {
        "digits": {"models": ["nin_cnn", "nin_ring", "pool_max"], "data": "digits"},
        "scenes": {"models": ["unet_ring"], "data": "mask_folder", "folder": "scenes"},
    }
    write_yaml("conf/profile/quick.yaml", profile)
    Path("data/scenes").mkdir()

    def compute_plans():
        Sweep().write_plans(Path("plans"))
        return {path.stem: path.read_text() for path in Path("plans").iterdir()}

    nin = Path("lit_rotinv/models/nin.py")
    plans = compute_plans()
    nin.write_text(nin.read_text().replace('"""', '"""Another docstring. ', 1))
    statement = "\nLIMIT = 1\n"
    for path, text, expected in [
        (nin, "# A comment.\n", ""),
        ("conf/model/nin_ring.yaml", "# A comment.\n", ""),
        ("lit_rotinv/plotting.py", statement, ""),
        ("lit_rotinv/evaluation/figures.py", statement, ""),
        ("lit_rotinv/datasets/figures.py", statement, ""),
        ("lit_rotinv/reports/charts.py", statement, ""),
        ("lit_rotinv/inference/preview.py", statement, ""),
        ("lit_rotinv/inference/map_writer.py", statement, ""),
        ("data/notes.txt", "unused", ""),
        (nin, statement, "nin_cnn nin_ring"),
        ("lit_rotinv/models/kumar.py", statement, "pool_max"),
        ("data_modules/scenes/folder.py", statement, "unet_ring"),
        ("lit_rotinv/tasks/base.py", statement, "nin_cnn nin_ring pool_max unet_ring"),
        ("conf/model/nin_ring.yaml", "    weight_decay: 0.2\n", "nin_ring"),
        ("data/scenes/a.png", "new", "unet_ring"),
        ("data/scenes/a.png", "changed", "unet_ring"),
    ]:
        assert Path(path).exists() or str(path).startswith("data/")
        append_text(path, text)
        previous, plans = plans, compute_plans()
        changed = {name for name in plans if plans[name] != previous[name]}
        assert changed == set(expected.split()), path


def test_dvc_reruns_only_stages_whose_plan_changed(checkout):
    profile = {"a": {"models": ["nin_cnn", "nin_ring"], "data": "digits"}}
    profile["b"] = {"models": ["unet"], "data": "mask_folder", "folder": "scenes"}
    write_yaml("conf/profile/quick.yaml", profile)
    # The real stages and dependencies, with training commands that only leave a trace.
    pipeline = yaml.safe_load(Path("dvc.yaml").read_text())
    groups = {"nin": ["nin_cnn", "nin_ring"], "unet": ["unet"]}
    groups |= {"steerable": ["steerable"], "kumar": ["pool_max"]}
    stages = {name: pipeline["stages"][name] for name in ("plans", *groups, "report")}
    pipeline["stages"] = stages
    output = "runs/${profile}/${item.model}"
    command = f"mkdir -p {output} && echo ${{item.model}} | tee -a trace >> {output}/log"
    for name, models in groups.items():
        stages[name] |= {"matrix": {"model": models}, "cmd": command}
    stages["report"]["cmd"] = "mkdir -p reports/quick && echo report >> trace"
    write_yaml("dvc.yaml", pipeline)
    init_dvc(checkout)

    def list_rerun_stages(command=(*DVC, "repro")):
        Path("trace").write_text("")
        run_subprocess(*command)
        return sorted(Path("trace").read_text().split())

    # A stage that the parallel processes failed to record in dvc.lock would run twice.
    make = ["make", "-f", ROOT / "Makefile", f"VENV={sys.prefix}", "-o", f"{sys.prefix}/installed"]
    expected = ["nin_cnn", "nin_ring", "pool_max", "report", "steerable", "unet"]
    assert list_rerun_stages([*make, "repro"]) == expected
    append_text("conf/model/nin_ring.yaml", "    weight_decay: 0.2\n")
    append_text("lit_rotinv/models/nin.py", "# A comment.\n")
    append_text("lit_rotinv/models/kumar.py", "LIMIT = 1\n")
    assert list_rerun_stages() == ["nin_ring", "report"]
    Path("data/scenes").mkdir()
    Path("data/scenes/a.png").touch()
    assert list_rerun_stages() == ["report", "unet"]


def test_prune_removes_only_run_files_that_sweep_created(project, monkeypatch):
    def execute_in_process(command):
        run_cli(*command[command.index("fit") :])

    monkeypatch.setattr("lit_rotinv.training.sweep._run_process", execute_in_process)

    def run_sweep(seeds, *options):
        experiment = {"models": ["nin_ring"], "data": "digits", "grid": {"seed_everything": seeds}}
        experiment["settings"] = TINY_SETTINGS | {"trainer.max_steps": 1}
        write_yaml("custom.yaml", {"tiny": experiment})
        return run_cli("sweep", "--profile=custom.yaml", "--model=nin_ring", "--prune", *options)

    def list_finished_runs():
        return sorted(path.parent.name for path in directory.rglob("metrics.json"))

    directory = Path("runs/custom/nin_ring")
    shutil.copytree("runs/digits", directory / "user_run")
    run_sweep([5, 6, 7])
    (directory / "tiny-seed=6/notes.txt").write_text("user file")
    output = run_sweep([7], "--dry")
    assert [line for line in output.splitlines() if "Would prune" in line] == [
        f"# Would prune {directory}/tiny-seed={seed}" for seed in (5, 6)
    ]
    assert len(list_finished_runs()) == 4
    run_sweep([7])
    assert list_finished_runs() == ["tiny-seed=7", "user_run"]
    assert not (directory / "tiny-seed=5").exists()
    assert [path.name for path in (directory / "tiny-seed=6").iterdir()] == ["notes.txt"]
    # Summaries outlive their runs.
    summaries = sorted(Path("results/custom/nin_ring").iterdir())
    assert [json.loads(path.read_bytes())["seed"] for path in summaries] == [5, 6, 7]
    # A repeat from config.yaml must not replace the summary.
    assert "summary" not in yaml.safe_load((directory / "tiny-seed=7/config.yaml").read_text())


def test_dvc_records_no_stopped_stage_and_experiments_use_own_code(checkout):
    pipeline = yaml.safe_load(Path("dvc.yaml").read_text())
    stages = {name: pipeline["stages"][name] for name in ("plans", "nin")}
    stages["nin"]["matrix"]["model"] = ["nin_ring"]
    write_yaml("dvc.yaml", {"stages": stages})
    experiment = {"models": ["nin_ring"], "data": "digits"}
    experiment["settings"] = TINY_SETTINGS | {"trainer.max_epochs": 30}
    write_yaml("conf/profile/quick.yaml", {"tiny": experiment})
    # Only the workspace has these data, because git ignores them.
    rng = np.random.default_rng(0)
    for index in range(24):
        pixels = rng.integers(256, size=(28, 28), dtype="uint8")
        write_image(f"data/images/{index % 2}/{index}.png", pixels)
    experiment |= {"data": "image_folder", "folder": "images"}
    experiment["settings"] = {"trainer.max_steps": 1, "model.sweep_size": 0}
    write_yaml("conf/profile/other.yaml", {"tiny": experiment})
    append_text("lit_rotinv/models/nin.py", "print('Imported', __file__)\n")
    init_dvc(checkout)
    for setting in (["user.name", "test"], ["user.email", "test@example.invalid"]):
        run_subprocess("git", "config", *setting)

    assert signal_after_checkpoint([*DVC, "repro"], "runs/quick/nin_ring/tiny", signal.SIGINT) != 0
    assert list(yaml.safe_load(Path("dvc.lock").read_text())["stages"]) == ["plans"]
    assert "Resuming" in run_subprocess(*DVC, "repro").stderr
    run_subprocess("git", "add", ".")
    run_subprocess("git", "commit", "-m", "First")
    process = run_subprocess(*DVC, "exp", "run", "--temp", "--name=other", "-S", "profile=other")
    assert f"Imported {checkout}/.dvc/tmp/" in process.stdout
    run_subprocess(*DVC, "exp", "apply", "other")
    assert Path("runs/other/nin_ring/tiny/metrics.json").exists()
    code = read_json("plans/nin_ring.json")["runs"]["tiny"]["code"]
    assert read_json("runs/other/nin_ring/tiny/run.json")["code"] == code
    assert len(list(Path("data").rglob("*.png"))) == 24
    run_subprocess("git", "checkout", ".")
    run_subprocess(*DVC, "checkout", "-f")
    assert Path("runs/quick/nin_ring/tiny/metrics.json").exists()
    client = MlflowClient(f"sqlite:///{checkout}/mlflow.db")
    runs = client.search_runs(["1"])
    assert [run.info.status for run in runs] == ["FINISHED"] * 2
    assert all(client.list_artifacts(run.info.run_id) for run in runs)


def test_published_runs_merge_into_another_store(project, tmp_path_factory, monkeypatch):
    other = tmp_path_factory.mktemp("other")
    remote = tmp_path_factory.mktemp("remote")
    for directory in (project, other):
        init_dvc(directory)
        text = f"    remote = shared\n['remote \"shared\"']\n    url = {remote}\n"
        append_text(directory / ".dvc/config", text)
    uri = f"sqlite:///{project}/mlflow.db"
    client = MlflowClient(uri, uri)
    run_id = read_json("runs/digits/run.json")["mlflow_run"]
    client.create_registered_model("digits")
    client.create_model_version("digits", f"runs:/{run_id}/model", run_id)
    client.set_registered_model_alias("digits", "best", "1")
    assert "2 run(s)" in run_cli("publish")
    run_subprocess(*DVC, "push")
    shutil.copy("mlruns.dvc", other)
    monkeypatch.chdir(other)
    run_subprocess(*DVC, "pull")
    run_cli("fit", *DIGITS, "--trainer.max_steps=1")
    assert "Added 2 run(s)" in run_cli("restore") and "Added 0 run(s)" in run_cli("restore")
    run_subprocess(*DVC, "checkout", "-f")
    client = MlflowClient(f"sqlite:///{other}/mlflow.db")
    runs = [client.get_run(run.info.run_id) for run in client.search_runs(["1"])]
    assert len(runs) == 3
    for run in runs:
        assert run.data.metrics and len(run.inputs.dataset_inputs) == 1
        assert client.list_artifacts(run.info.run_id, "predictions")
        (output,) = run.outputs.model_outputs
        assert Path(client.get_logged_model(output.model_id).artifact_location, "MLmodel").exists()
    for uri in ("models:/digits/1", "models:/digits@best"):
        assert lit_rotinv.load(uri).name == "nin_ring"


def test_wheel_holds_presets_and_digits(tmp_path):
    run_subprocess(
        sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT
    )
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path)
    code = "from lit_rotinv.presets import find_preset; print(find_preset('digits', 'data'))"
    assert run_subprocess(sys.executable, "-c", code, cwd=tmp_path).stdout.startswith(str(tmp_path))
    assert (tmp_path / "data_modules/images/digits.npz").exists()


def test_directory_placeholder_replaces_the_root_option():
    plan = {"models": ["fpn_fast"], "data": "geo", "folder": "site"}
    profile = {"a": plan | {"settings": {"data.images": "<folder>/a.tif"}}, "b": plan}
    first, second = expand_profile(profile, Path("data"))
    assert first.arguments[4:] == ["--data.images=data/site/a.tif"]
    assert second.arguments[4:] == ["--data.root=data/site"]
