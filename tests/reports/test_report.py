import csv
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from helpers import ROOT, read_json, run_cli, write_tiff
from mlflow import MlflowClient

import lit_rotinv
from lit_rotinv.reports.charts import generate_charts, generate_confusion_figures
from lit_rotinv.reports.figures import generate_figures
from lit_rotinv.reports.results import assign_short_labels, collect_results
from lit_rotinv.tracking.run_directory import RunDirectory
from lit_rotinv.tracking.summary import Summary

FIXTURES = ROOT / "tests" / "fixtures"


def update_json(path, changes):
    path.write_text(json.dumps(read_json(path) | changes))


def copy_run(directory_name, accuracy, /, seed=0, data=None, **model_arguments):
    run = Path(shutil.copytree("runs/digits", f"copies/{directory_name}"))
    config = yaml.safe_load((run / "config.yaml").read_text())
    config["seed_everything"] = seed
    config["model"]["init_args"] |= model_arguments
    (run / "config.yaml").write_text(yaml.safe_dump(config))
    update_json(run / "run.json", {"data": read_json(run / "run.json")["data"] | (data or {})})
    update_json(run / "metrics.json", {"test/accuracy": accuracy})
    return run


def read_csv(name):
    return list(csv.DictReader(Path("reports", name).read_text("utf-8").splitlines()))


def build_drop_table(directory="copies"):
    run_cli("report", directory, "--tables_only")
    return read_csv("rotation_drop.csv")


def read_compact_page():
    return re.sub(r" *\| *", "|", Path("reports/report.md").read_text("utf-8"))


def collect_single_data_set(directory):
    (results,) = collect_results([Path(directory)]).values()
    return results


def test_only_seeds_are_averaged(project):
    copy_run("a", 0.5)
    copy_run("b", 0.7, seed=1)
    copy_run("c", 0.9, seed=2, lr=0.5)
    rows = {r["Model"]: (r["Accuracy %"], r["Accuracy % spread"]) for r in build_drop_table()}
    assert rows == {
        "nin_ring width=0.08 (lr=0.01)": ("60.00", "14.14"),
        "nin_ring width=0.08 (lr=0.5)": ("90.00", ""),
    }
    labels = assign_short_labels(collect_single_data_set("copies"))
    assert list(labels) == ["nin_ring lr=0.01", "nin_ring lr=0.5"]


def test_labels_name_only_the_settings_that_distinguish_runs(project):
    copy_run("a", 0.5)
    copy_run("b", 0.6, optimizer="muon", lr=0.5, weight_decay=0.3)
    copy_run("c", 0.7, optimizer="muon", lr=0.2, weight_decay=0.3)
    rows = {row["Accuracy %"]: row["Model"].partition(" (")[2] for row in build_drop_table()}
    assert rows == {
        "50.00": "optimizer=adamw)",
        "60.00": "optimizer=muon, lr=0.5)",
        "70.00": "optimizer=muon, lr=0.2)",
    }
    settings = [json.loads(row["Settings"]) for row in read_csv("digits-seeds.csv")]
    assert [item["model.weight_decay"] for item in settings[1:]] == [0.3, 0.3]


def test_null_option_and_older_defaults_are_separate_results(project):
    copy_run("a", 0.9)
    copy_run("null", 0.5, seed=1, options={"width": 0.08, "mode": None})
    copy_run("older", 0.1, seed=2)
    checkpoint = torch.load("copies/older/best.ckpt")
    checkpoint["rotinv"]["options"]["dropout"] = 0.4
    torch.save(checkpoint, "copies/older/best.ckpt")
    assert sorted(row["Accuracy %"] for row in build_drop_table()) == ["10.00", "50.00", "90.00"]


def test_published_score_requires_matching_protocol(project):
    mnist = {"name": "mnist", "fingerprint": "other", "sizes": {"train": 1000}}
    copy_run("mnist", 0.5, data=mnist, name="nin_schmid")
    copy_run("digits", 0.5, data={"sizes": {"train": 1000}}, name="nin_schmid")
    scores = {row["Data"]: row["Paper %"] for row in build_drop_table()}
    assert scores == {"mnist": "78.26", "digits": ""}


# The paper has 78.26. Three seeds that are 1 apart have an interval of ±4.303 / √3 = ±2.48.
@pytest.mark.parametrize(
    ("accuracies", "step_count", "verdict"),
    [
        ([0.77], 10, "reproduced|-1.3 points from the paper, one seed"),
        ([0.7], 10**6, "not tested at the paper's budget|-8.3 points"),
        ([0.69, 0.7, 0.71], 10, "not tested at the paper's budget|-8.3 points"),
        ([0.74, 0.75, 0.76], 10**6, "not tested at the paper's budget|-3.3 points"),
        ([0.69, 0.7, 0.71], 10**6, "contradicted|-8.3 points from the paper (-10.7 to -5.8, 3"),
    ],
)
def test_claims_are_checked_and_missing_experiments_listed(
    project, accuracies, step_count, verdict
):
    mnist = {"name": "mnist", "sizes": {"train": 1000}}
    for seed, accuracy in enumerate(accuracies):
        run = copy_run(str(seed), accuracy, seed, data=mnist, name="nin_schmid")
        update_json(run / "metrics.json", {"train/steps": step_count})
    build_drop_table()
    page = read_compact_page()
    assert f"nin_schmid on 1000 images, less 2 points|{verdict}" in page
    assert "Kumar:" not in page
    missing = {(r["Model"], r["Experiment"]): r["Paper %"] for r in read_csv("mnist-not_run.csv")}
    assert missing["nin_schmid", "500 images"] == "70.01"
    assert missing["nin_schmid", "1000 images, σ set 0"] == "56.73"
    assert ("nin_schmid", "1000 images") not in missing


def test_models_are_compared_only_at_the_same_optimizer_and_steps(project):
    def read_claim():
        build_drop_table()
        return re.findall(r"on rotated digits\|(.*) points", read_compact_page())

    rotated = {"name": "rotated_mnist_generated"}
    copy_run("schmid", 0.7, data=rotated, name="nin_schmid")
    copy_run("gauss", 0.9, data=rotated, name="nin_gauss")
    copy_run("mixed", 0.8, data=rotated, name="nin_mixed")
    copy_run("muon", 0.71, data=rotated, name="nin_cnn", optimizer="muon")
    longer = copy_run("longer", 0.72, data=rotated, name="nin_cnn", lr=0.5)
    update_json(longer / "metrics.json", {"train/steps": 1000})
    assert read_claim() == []
    copy_run("cnn", 0.75, data=rotated, name="nin_cnn")
    assert read_claim() == ["reproduced|+5.0"]


def test_each_sift_model_gets_its_own_verdict(project):
    # The paper has 99.56 and 99.58.
    mnist = {"name": "mnist", "sizes": {"train": 58000}}
    for name, accuracy in (("sift_cnn", 0.99), ("sift_hybrid", 0.97)):
        copy_run(name, accuracy, data=mnist, name=name, options={})
    for path in Path("copies").glob("*/best.ckpt"):
        path.unlink()  # It holds the options of another model.
    build_drop_table()
    page = read_compact_page()
    assert "sift_cnn on mnist, less 1 point|reproduced|-0.6 points" in page
    assert "sift_hybrid on mnist, less 1 point|not tested at the paper's budget|-2.6 points" in page


def test_summaries_give_the_tables_of_their_runs(project):
    for seed in (0, 1):
        run = RunDirectory(copy_run(str(seed), 0.5 + seed / 5, seed))
        Summary.from_run(run).write(Path(f"summaries/{seed}.summary.json"))
    expected = build_drop_table()
    shutil.rmtree("copies")
    assert build_drop_table("summaries") == expected
    assert expected[0]["Accuracy %"] == "60.00"
    assert str(project) not in Path("summaries/0.summary.json").read_text()
    assert "score_by_angle" in dict(generate_figures(collect_single_data_set("summaries")))
    Path("summaries/0.summary.json").write_text("{")
    assert "0.summary.json: corrupt" in run_cli("report", "summaries", fails=True)


def test_sigma_set_and_pooling_tables(project):
    mnist = {"name": "mnist", "sizes": {"train": 1000}}
    copy_run("a", 0.5, data=mnist, name="nin_schmid", options={"sigma_set": 1})
    copy_run("b", 0.9, data=mnist, name="pool_max")
    build_drop_table()
    (row,) = read_csv("mnist-sigma_sets.csv")
    assert (row["σ set"], row["Accuracy %"], row["Paper %"]) == ("1", "50.00", "71.21")
    assert [row["Accuracy %"] for row in read_csv("mnist-pooling.csv")] == ["90.00"]


def test_any_angle_score_is_shown_against_its_own_subset(project):
    run = copy_run("a", 0.9)
    curves = {"angles": [0, 30, 90], "scores": [0.5, 0.2, 0.5], "changed_percent": [0, 35, 0]}
    update_json(run / "details.json", curves)
    update_json(
        run / "metrics.json", {"test/accuracy_any_angle": 0.4, "test/changed_percent_45": 7}
    )
    (row,) = build_drop_table()
    assert (row["Subset at 0° %"], row["Any angle %"]) == ("50.00", "40.00")
    assert row["Any angle % subset"] == "on 2 of 1000"
    page = read_compact_page()
    assert "|320|on 2 of 1000|50.00|40.00|35.00|7.00|0.00|" in page
    assert not [line for line in page.splitlines() if "Any angle" in line and "Accuracy" in line]
    assert list(read_csv("by_angle.csv")[1].values())[1:] == ["30", "20.000", "35.000"]


def test_runs_of_earlier_formats_are_reported(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("format_1/nin_ring", "format_2/unet_ring"):
        shutil.copytree(FIXTURES / name, Path("copies", name))
    rows = {row["Data"]: row for row in build_drop_table()}
    assert rows["digits"]["Accuracy %"] == "68.40"
    columns = ("mIoU %", "Subset at 0° %", "Any angle %")
    assert [rows["scenes"][column] for column in columns] == ["50.64", "47.13", "44.91"]
    results = collect_single_data_set("copies/format_2")
    assert "predictions" not in dict(generate_figures(results))
    shutil.copytree(FIXTURES / "format_2" / "scenes", "scenes")
    assert "predictions" in dict(generate_figures(results))


def test_replacement_counts_only_when_finished(project):
    copy_run("a", 0.5)
    replacement = copy_run("a/.replacement", 0.9, lr=0.5)
    assert [row["Accuracy %"] for row in build_drop_table()] == ["90.00"]
    (replacement / "metrics.json").unlink()
    assert [row["Accuracy %"] for row in build_drop_table()] == ["50.00"]


def test_invalid_directories_are_rejected(project):
    assert "no finished run" in run_cli("report", "missing", fails=True)
    assert "is a run's directory" in run_cli("report", "runs", "--out", "runs/digits", fails=True)


def test_charts_need_more_than_one_point(project):
    def build_charts():
        return dict(generate_charts(collect_single_data_set("copies")))

    copy_run("a", 0.5)
    assert set(build_charts()) == {"score_by_angle", "learning_curves"}
    copy_run("b", 0.6, name="nin_cnn")
    assert set(build_charts()) == {"score_by_angle", "learning_curves", "drop_by_model"}
    copy_run("c", 0.8, data={"fingerprint": "other", "sizes": {"train": 1000}})
    (axes,) = build_charts()["score_by_size"].axes
    curves = {line.get_label(): line.get_xydata().tolist() for line in axes.lines}
    assert curves["nin_ring"] == [[320, 50], [1000, 80]]


def test_confusion_matrix_sums_the_seeds(project):
    for seed in (0, 1):
        run = copy_run(str(seed), 0.5, seed=seed, data={"classes": ["a", "b"]})
        update_json(run / "details.json", {"confusion": [[3, 1], [seed, 5]]})
    ((_, figure),) = generate_confusion_figures(collect_single_data_set("copies"))
    assert [text.get_text() for text in figure.axes[0].texts] == ["6", "2", "1", "10"]


def test_report_and_figures_are_logged_to_mlflow(project):
    assert "These scenes are synthetic" in run_cli("report", "runs", "--out", "out")
    client = MlflowClient(f"sqlite:///{project}/mlflow.db")
    (run,) = client.search_runs(["1"], "tags.task = 'report'")
    logged = {file.path for file in client.list_artifacts(run.info.run_id)}
    figures = {
        "digits": ("score_by_angle", "learned_kernels", "feature_maps", "confusion-nin_ring"),
        "synthetic_scenes": ("predictions", "changed_pixels", "class_positions"),
    }
    expected = {f"{data}-{name}.png" for data, names in figures.items() for name in names}
    assert expected | {"rotation_drop.json", "filter_banks.png", "report.md"} <= logged
    links = re.findall(r"\]\((.*png)\)", Path("out/report.md").read_text("utf-8"))
    assert set(links) == {path.name for path in Path("out").glob("*.png")}


def test_user_model_and_data_without_angle_sweep(project):
    network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(16, 2))
    samples = [(torch.randn(1, 4, 4), index % 2) for index in range(40)]
    overrides = {"trainer.max_steps": 2, "model.sweep_size": 0}
    run = lit_rotinv.fit(network, {"train": samples}, run_dir="user/a", overrides=overrides)
    (row,) = build_drop_table("user")
    assert float(row["Accuracy %"]) == pytest.approx(100 * run.metrics["test/accuracy"], abs=0.01)
    assert "Any angle %" not in row
    assert Path("reports/by_angle.csv").read_text() == "run,angle,score,changed_percent\n"
    curves, confusion = dict(generate_figures(collect_single_data_set("user")))
    assert curves == "learning_curves" and confusion.startswith("confusion-Sequential")
    assert read_json("user/a/details.json")["learning_curve"]["steps"] == [1, 2]


def test_geo_run_has_sample_figures(project):
    labels = (np.indices((1, 256, 256)).sum(0) // 16 % 2).astype(np.uint8)
    noise = np.random.default_rng(0).integers(1, 100, (3, 256, 256), dtype=np.uint8)
    overrides = {
        "data.images": write_tiff("ortho.tif", noise + 100 * labels, 1),
        "data.labels": write_tiff("labels.tif", labels, 1),
        "data.crop_size": 32,
        "data.block_size": 64,
        "model.options": {"width": 2, "depth": 1},
        "model.sweep_size": 0,
        "trainer.max_steps": 1,
    }
    lit_rotinv.fit("unet_ring", "geo", run_dir="geo/a", overrides=overrides)
    assert "mIoU %" in build_drop_table("geo")[0]
    assert set(dict(generate_figures(collect_single_data_set("geo")))) == {
        "learned_kernels", "predictions", "changed_pixels", "feature_maps", "confusion-unet_ring",
    }  # fmt: skip


def test_learning_curve_shows_the_logged_validations(project):
    client = MlflowClient("sqlite:///mlflow.db")
    run_id = read_json("runs/digits/run.json")["mlflow_run"]
    figure = dict(generate_charts(collect_single_data_set("runs/digits")))["learning_curves"]
    keys = (("val/accuracy", 100), ("train/loss", 1))
    for axes, (key, factor) in zip(figure.axes, keys, strict=True):
        expected = [[x.step, factor * x.value] for x in client.get_metric_history(run_id, key)]
        assert len(expected) == 4
        np.testing.assert_allclose(axes.lines[-1].get_xydata(), expected, atol=1e-3)
