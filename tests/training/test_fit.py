import errno
import shutil
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import yaml
from helpers import DIGITS, SCENES, read_json, run_cli
from torch._dynamo.testing import CompileCounter

import lit_rotinv
from data_modules.images.mnist import Digits
from lit_rotinv.evaluation.metrics import Evaluation
from lit_rotinv.tasks.classification import Classification
from lit_rotinv.tracking.run_directory import RunDirectory
from lit_rotinv.training import callbacks
from lit_rotinv.training.config import TrainingConfig


def test_run_directory_is_complete_and_scores_match_model(project):
    files = {path.name for path in Path("runs/digits").iterdir()}
    assert {"config.yaml", "best.ckpt", "last.ckpt", "metrics.json"} <= files
    metrics, data = read_json("runs/digits/metrics.json"), Digits()
    images, labels, _ = data.get_evaluation_batch("test", range(data.info.sizes["test"]))
    model = lit_rotinv.load("runs/digits")
    assert not model.training
    assert (model(images).argmax(1) == labels).sum() / 1000 == pytest.approx(
        metrics["test/accuracy"]
    )
    assert metrics["test/accuracy_right_angles"] == metrics["test/accuracy"] > 0.15
    assert metrics["test/changed_percent"] == metrics["test/drop_percent"] == 0


def test_summary_of_finished_run_is_written_without_training(project):
    run = ("fit", *DIGITS, "--run_dir=runs/digits")
    assert "must end in .summary.json" in run_cli(*run, "--summary=params.yaml", fails=True)
    assert "finished already" in run_cli(*run, "--summary=out/a.summary.json")
    summary = read_json("out/a.summary.json")
    assert summary["metrics"] == read_json("runs/digits/metrics.json")
    assert summary["settings"]["data.train_size"] == 320 and "summary" not in summary["settings"]


def test_loader_workers_change_no_score(project):
    run_cli("fit", *SCENES, "--data.num_workers", 2, "--run_dir", "runs/workers")
    serial, parallel = (read_json(f"runs/{name}/metrics.json") for name in ("scenes", "workers"))
    assert serial | {"train/seconds": 0} == parallel | {"train/seconds": 0}


def test_finished_run_is_replaced_only_with_overwrite(project):
    checkpoint, run = Path("runs/digits/best.ckpt"), ("fit", *DIGITS, "--run_dir", "runs/digits")
    before = checkpoint.read_bytes()
    assert "finished already" in run_cli(*run)
    assert "model.lr was 0.01, now 0.5" in run_cli(*run, "--model.lr", 0.5, fails=True)
    assert "no option 'widht'" in run_cli(
        *run, "--overwrite", "--model.options.widht", 1, fails=True
    )
    assert checkpoint.read_bytes() == before
    assert "Resuming" not in run_cli(*run, "--overwrite", "--trainer.max_steps", 3)
    assert read_json("runs/digits/metrics.json")["train/steps"] == 3


def test_changed_data_are_never_resumed(project):
    run = ("fit", *SCENES, "--data.root", "data", "--trainer.max_steps", 1, "--run_dir", "runs/a")
    run_cli(*run)
    Path("runs/a/metrics.json").unlink()
    masks = sorted(Path("data").rglob("*_mask.png"))
    shutil.copyfile(masks[0], masks[1])
    assert "the data have changed" in run_cli(*run, fails=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-c nin_rign -c digits", "Did you mean nin_ring?"),
        ("-c nin_ring", "give one data preset"),
        ("-c nin_ring -c digits --data.train_size 9999", "must be in [10, 3500]"),
        ("-c nin_ring -c digits --data.train_size 3", "must be in [10, 3500]"),
        ("-c nin_ring -c digits --data.batch_size 1", "error: batch_size must be >= 2, got 1"),
        ("-c nin_ring -c digits --model.sweep_size -1", "error: sweep_size must be >= 0, got -1"),
        ("-c nin_ring -c digits --model.name absent", "error: there is no model 'absent'"),
        ("-c nin_ring -c digits --model.name absent.build", "absent.build cannot be imported"),
        ("-c nin_ring -c digits --early_stopping 0", "early_stopping must be >= 1"),
        ("-c unet -c digits", "unet is a model for segmentation"),
        ("-c unet -c mask_folder", "error: --data.root is required"),
        ("-c nin_ring -c image_folder --data.root nowhere", "nowhere: no such file or directory"),
        ("-c nin_ring -c digits --ckpt_path last.ckpt", "--ckpt_path"),
    ],
)
def test_invalid_arguments_give_message_and_write_nothing(
    tmp_path, monkeypatch, arguments, message
):
    monkeypatch.chdir(tmp_path)
    assert message in run_cli("fit", *arguments.split(), fails=True)
    assert not list(tmp_path.iterdir())


def test_nan_loss_stops_the_run_and_writes_no_checkpoint(project):
    assert "NaN or infinite" in run_cli(
        "fit", *DIGITS, "--model.lr", 1e30, "--run_dir", "runs/a", fails=True
    )
    assert not Path("runs/a/metrics.json").exists() and not Path("runs/a/best.ckpt").exists()


def test_late_nan_leaves_the_checkpoints_from_before_it(project, monkeypatch):
    loss = Classification.compute_loss
    monkeypatch.setattr(
        Classification,
        "compute_loss",
        lambda task, *batch: loss(task, *batch) * (torch.nan if task.global_step == 25 else 1),
    )
    assert "in epoch 3" in run_cli("fit", *DIGITS, "--run_dir", "runs/a", fails=True)
    for name in ("best.ckpt", "last.ckpt"):
        assert all(p.isfinite().all() for p in lit_rotinv.load(f"runs/a/{name}").parameters())


def test_compiled_run_loads_as_uncompiled_model(project, monkeypatch):
    counter = CompileCounter()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=counter, fullgraph=True))
    torch.compiler.reset()
    run_cli("fit", *DIGITS, "--model.compile=true", "--trainer.max_steps=1", "--run_dir=runs/a")
    assert counter.frame_count > 0
    compiled, eager = (lit_rotinv.load(run).state_dict() for run in ("runs/a", "runs/digits"))
    assert compiled.keys() == eager.keys()


def test_full_disk_keeps_previous_checkpoint(project, monkeypatch):
    path = Path("runs/digits/last.ckpt")
    previous = path.read_bytes()
    write_checkpoint = callbacks.write_checkpoint

    def write_to_full_disk(checkpoint, target):
        error = OSError(errno.ENOSPC, "No space left on device")
        with mock.patch("os.fsync", side_effect=error if target.name == path.name else None):
            write_checkpoint(checkpoint, target)

    monkeypatch.setattr(callbacks, "write_checkpoint", write_to_full_disk)
    arguments = ("fit", *DIGITS, "--trainer.max_epochs=5", "--run_dir=runs/digits")
    assert "No space left on device" in run_cli(*arguments, fails=True)
    assert path.read_bytes() == previous
    assert not list(path.parent.glob(".partial*"))


def test_two_jobs_cannot_share_run_directory(project):
    with RunDirectory(Path("runs/a")).lock():
        assert "another job" in run_cli("fit", *DIGITS, "--run_dir", "runs/a", fails=True)


def test_fine_tuning_starts_from_source_weights(project):
    tune = ("--model.init_from", "runs/scenes", "--model.lr", 1e-9, "--trainer.max_steps", 1)
    run_cli("fit", *SCENES, *tune, "--data.ignore+", "water", "--run_dir", "runs/a")
    source, tuned = (lit_rotinv.load(run).network for run in ("runs/scenes", "runs/a"))
    torch.testing.assert_close(list(tuned.decoder.parameters()), list(source.decoder.parameters()))
    assert tuned.segmentation_head.out_channels == 6


@pytest.mark.parametrize("run", ["runs/digits", "runs/scenes"])
def test_test_repeats_the_scores_of_fit(project, run):
    run_cli("test", run, "--out", "scores.json")
    assert read_json("scores.json").items() <= read_json(f"{run}/metrics.json").items()


class Payload:
    def __reduce__(self):
        return Path("ran").touch, ()


def test_untrusted_run_directory_executes_no_code(project, monkeypatch):
    Path("untrusted.py").write_text("open('ran', 'w')\n")
    monkeypatch.syspath_prepend(project)
    config = yaml.safe_load(Path("runs/digits/config.yaml").read_text())
    config["trainer"]["callbacks"] = [{"class_path": "untrusted.Callback"}]
    config["model"]["class_path"] = "untrusted.Task"
    checkpoint = torch.load("runs/digits/best.ckpt") | {
        "hyper_parameters": {"_class_path": "untrusted.Task"}
    }
    torch.save(checkpoint, "runs/digits/best.ckpt")
    Path("runs/digits/config.yaml").write_text(yaml.safe_dump(config))
    run_cli("test", "runs/digits")
    config["data"]["class_path"] = "untrusted.Data"
    Path("runs/digits/config.yaml").write_text(yaml.safe_dump(config))
    assert "not imported" in run_cli("test", "runs/digits", fails=True)
    assert "never causes an import" in run_cli("fit", "-c", "runs/digits/config.yaml", fails=True)
    torch.save(checkpoint | {"extra": Payload()}, "runs/digits/best.ckpt")
    assert "not a checkpoint" in run_cli("test", "runs/digits", fails=True)
    assert not Path("ran").exists() and "untrusted" not in sys.modules


def test_foreign_files_are_not_replaced(project):
    Path("config.yaml").write_text("user file")
    assert "not a file of a run" in run_cli(
        "fit", *DIGITS, "--run_dir", ".", "--overwrite", fails=True
    )
    assert Path("config.yaml").read_text() == "user file"
    assert "is a run" in run_cli("report", "runs", "--out", "runs/digits", fails=True)


def test_schmid_network_learns_without_batch_norm(project):
    run_cli(
        "fit",
        "-c",
        "nin_schmid",
        "-c",
        "digits",
        "--trainer.max_epochs=2",
        "--model.sweep_size=1",
        "--run_dir=a",
    )
    assert read_json("a/metrics.json")["val/accuracy"] > 0.25


@pytest.mark.parametrize(
    "settings",
    [
        {"model.name": "untrusted.build"},
        {"model.name": "lit_rotinv.training.sweep.os.getcwd"},
        {"model.options": {"width": {"class_path": "lit_rotinv.training.sweep.Path"}}},
        {"trainer.callbacks": [{"class_path": "untrusted.Callback"}]},
        {"trainer": "other.yaml"},
    ],
)
def test_fit_rejects_class_paths_in_run_config(tmp_path, settings):
    (tmp_path / "run.json").write_text("{}")
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(settings))
    output = run_cli("fit", *DIGITS, "-c", tmp_path / "config.yaml", fails=True)
    assert "never causes an import" in output


def test_overwrite_keeps_old_run_until_new_run_finishes(project):
    directory = Path("runs/digits")
    previous = {path: path.read_bytes() for path in directory.glob("[!.]*")}
    (directory / "notes.txt").write_text("user file")
    arguments = ("fit", *DIGITS, "--run_dir", directory, "--overwrite", "--trainer.max_steps=5")
    assert "NaN or infinite" in run_cli(*arguments, "--model.lr=1e30", fails=True)
    assert "is both" in run_cli(*arguments, "--model.init_from", directory, fails=True)
    assert {path: path.read_bytes() for path in previous} == previous
    run_cli(*arguments)
    assert read_json(directory / "metrics.json")["train/steps"] == 5
    assert (directory / "notes.txt").exists() and not (directory / ".replacement").exists()


@pytest.mark.parametrize("name", ["best.ckpt", "last.ckpt"])
def test_overwrite_replaces_truncated_checkpoint(project, name):
    path = Path("runs/digits", name)
    path.write_bytes(path.read_bytes()[:2000])
    arguments = ("fit", *DIGITS, "--run_dir=runs/digits")
    assert "--overwrite" in run_cli(*arguments, fails=True)
    run_cli(*arguments, "--overwrite")
    assert not lit_rotinv.load(path).training


def test_larger_max_epochs_extends_finished_run(project):
    arguments = ("fit", *DIGITS, "--run_dir=runs/digits")
    assert "max_epochs was 4, now 3" in run_cli(*arguments, "--trainer.max_epochs=3", fails=True)
    previous = lit_rotinv.load("runs/digits/last.ckpt")
    assert "Resuming" in run_cli(*arguments, "--trainer.max_epochs=5")
    assert read_json("runs/digits/metrics.json")["train/steps"] == 50
    assert read_json("runs/digits/details.json")["learning_curve"]["steps"] == [10, 20, 30, 40, 50]
    extended = lit_rotinv.load("runs/digits/last.ckpt")
    assert not torch.equal(next(previous.parameters()), next(extended.parameters()))
    assert "finished already" in run_cli(*arguments, "--trainer.max_epochs=5")


def test_early_stopping_without_angle_sweep(project, monkeypatch):
    monkeypatch.setattr(Evaluation, "compute", compute_constant_scores)
    run_cli("fit", *DIGITS, "--early_stopping=2", "--model.sweep_size=0", "--run_dir=runs/a")
    metrics = read_json("runs/a/metrics.json")
    # The first validation sets the best score, and two more do not improve it.
    assert metrics["train/steps"] == 30
    assert "test/accuracy_right_angles" in metrics
    assert not read_json("runs/a/details.json").get("angles")
    assert "nin_ring" in run_cli("report", "runs/a", "--tables_only", "--out=report")


def compute_constant_scores(evaluation, compute=Evaluation.compute):
    scores, details = compute(evaluation)
    return {key: 0.5 if key == "val/accuracy" else x for key, x in scores.items()}, details


@pytest.mark.parametrize(
    ("limit", "expected"), [([], (3, 3)), (["--trainer.max_epochs=2"], (2, 1))]
)
def test_min_train_steps_scales_only_default_epochs(limit, expected):
    arguments = ["-c", "nin_ring", "-c", "digits", "--data.train_size=320"]
    epoch_count = TrainingConfig(arguments).config.trainer.max_epochs
    config = TrainingConfig([*arguments, f"--min_train_steps={25 * epoch_count}", *limit])
    config.adjust_default_epochs()
    trainer = config.create_trainer([])
    assert trainer.max_epochs == expected[0] * (1 if limit else epoch_count)
    assert trainer.check_val_every_n_epoch == expected[1]


def test_default_epochs_do_not_cap_max_steps(project):
    # The preset's 10 epochs have 2 steps each.
    overrides = {"data.train_size": 64, "model.options.width": 0.05, "model.sweep_size": 0}
    run = lit_rotinv.fit("nin_ring", "digits", overrides=overrides | {"trainer.max_steps": 27})
    assert run.metrics["train/steps"] == 27


def test_run_stopped_before_its_last_validation_keeps_its_loss(project, monkeypatch):
    arguments = ("fit", *DIGITS, "--trainer.check_val_every_n_epoch=9", "--run_dir=runs/a")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Evaluation, "compute", lambda _: 1 / 0)
        run_cli(*arguments)
    run_cli(*arguments)
    curves = [read_json(f"runs/{name}/details.json")["learning_curve"] for name in ("a", "digits")]
    assert curves[0]["losses"] == curves[1]["losses"][-1:]
