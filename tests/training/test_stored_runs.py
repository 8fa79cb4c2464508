"""Runs of every stored format open, test, predict, export and resume."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, read_band, read_json, run_cli, write_image
from sklearn.metrics import jaccard_score

import lit_rotinv
from lit_rotinv.models.migrations import FORMAT_VERSION

FIXTURES = ROOT / "tests/fixtures"
CLASSIFIERS = ["format_1/nin_ring", "format_1/steerable", "format_2/steerable", "format_3/nin_ring"]


def test_current_format_has_fixture():
    assert read_json(FIXTURES / CLASSIFIERS[-1] / "run.json")["format"] == FORMAT_VERSION


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_classifier_tests_reports_and_predicts(tmp_path, name):
    run = FIXTURES / name
    run_cli("test", run, "--out", tmp_path / "scores.json")
    stored = read_json(run / "metrics.json")["test/accuracy"]
    assert read_json(tmp_path / "scores.json")["test/accuracy"] == pytest.approx(stored, abs=0.002)
    assert f"{100 * stored:.2f}" in run_cli("report", run, "--tables_only", "--out", tmp_path)
    pixels = np.random.default_rng(0).integers(256, size=(28, 28), dtype="uint8")
    run_cli("predict", run, write_image(tmp_path / "digit.png", pixels), "--out", tmp_path / "out")
    assert "digit.png" in next((tmp_path / "out").glob("*.csv")).read_text()


@pytest.mark.parametrize("name", ["format_1/steerable", "format_2/unet_ring"])
def test_export_matches_model(tmp_path, name):
    import onnxruntime

    run_cli("export", FIXTURES / name, "--out", tmp_path / "model.onnx")
    model = lit_rotinv.load(FIXTURES / name)
    size = model.data.image_size or 32
    images = model.mean + model.std * torch.randn(1, len(model.mean), size, size)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    logits = session.run(None, {session.get_inputs()[0].name: images.numpy()})[0]
    torch.testing.assert_close(torch.from_numpy(logits), model(images), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_stopped_classifier_resumes_with_stored_architecture(project, name):
    run = shutil.copytree(FIXTURES / name, project / "runs/old")
    stored = read_json(run / "metrics.json")["test/accuracy"]
    (run / "metrics.json").unlink()
    assert "Resuming" in run_cli("fit", "-c", run / "config.yaml", "--run_dir", run)
    assert read_json(run / "metrics.json")["test/accuracy"] == pytest.approx(stored, abs=0.002)


@pytest.fixture
def segmenter(project):
    """A copy of the run, beside its scenes, whose offset tags it was trained without."""
    shutil.copytree(FIXTURES / "format_2/scenes", "scenes")
    return Path(shutil.copytree(FIXTURES / "format_2/unet_ring", "runs/old"))


def test_segmenter_tests_and_predicts_without_offset_tags(segmenter):
    stored = read_json(segmenter / "metrics.json")
    run_cli("test", segmenter, "--out=scores.json")
    assert read_json("scores.json")["test/miou"] == pytest.approx(stored["test/miou"], abs=0.002)
    name = Path(*read_json(segmenter / "split.json")["test"]).name
    run_cli("predict", segmenter, f"scenes/images/{name}", "--out=maps")
    predicted = read_band(f"maps/{name}")
    target = read_band(f"scenes/masks/{name}")
    miou = jaccard_score(target.ravel(), predicted.ravel(), average="macro")
    assert miou == pytest.approx(stored["test/miou"], abs=0.002)


def test_stopped_segmenter_resumes_to_stored_weights(segmenter):
    expected = lit_rotinv.load(segmenter / "last.ckpt").state_dict()
    (segmenter / "stopped.ckpt").replace(segmenter / "last.ckpt")
    (segmenter / "metrics.json").unlink()
    arguments = ("fit", "-c", segmenter / "config.yaml", "--run_dir", segmenter)
    assert "Resuming" in run_cli(*arguments)
    resumed = lit_rotinv.load(segmenter / "last.ckpt")
    # Another CPU rounds differently.
    torch.testing.assert_close(resumed.state_dict(), expected, atol=0.02, rtol=0.02)
    assert not resumed.data.apply_scale_tags
    assert "finished already" in run_cli(*arguments)


@pytest.mark.parametrize(
    ("setting", "cause"),
    [("--model.optimizer=muon", "optimizer was adamw"), ("--data.shift=0", "shift was unset")],
)
def test_setting_that_a_stored_run_lacks_is_a_change(project, setting, cause):
    run = shutil.copytree(FIXTURES / "format_1/steerable", project / "runs/old")
    assert cause in run_cli("fit", "-c", run / "config.yaml", "--run_dir", run, setting, fails=True)


def test_run_of_format_1_is_repeated_and_fine_tuned(project):
    run = FIXTURES / "format_1/steerable"
    short = ("fit", "-c", run / "config.yaml", "--trainer.max_steps=1", "--run_dir")
    run_cli(*short, "runs/again")
    assert lit_rotinv.load("runs/again").options == lit_rotinv.load(run).options
    tuning = (f"--model.init_from={run}", "--model.options.dropout=0.3", "--model.lr=1e-9")
    run_cli(*short, "runs/tuned", *tuning)
    torch.testing.assert_close(
        *(list(lit_rotinv.load(r).parameters()) for r in ("runs/tuned", run))
    )
