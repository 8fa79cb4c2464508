import re
import runpy
import shlex
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, read_band, read_json, run_cli, run_subprocess, write_image

from lit_rotinv.datasets.example import write_example
from lit_rotinv.models import registry
from lit_rotinv.training.sweep import Sweep

README = ROOT / "README.md"
PAGES = [README, *sorted((ROOT / "docs").rglob("*.md"))]
# Small enough for a test, and without downloads.
SMALL_MODELS = {
    "fpn_fast": '{"pretrained": false, "encoder": "test_resnet", "width": 8}',
    "resnet_invariant": '{"pretrained": false, "encoder": "test_resnet", "min_side": 32}',
    "unet_steerable": '{"width": 2, "depth": 1}',
}


@pytest.fixture(autouse=True)
def isolate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = set(registry.MODELS)
    yield
    for name in set(registry.MODELS) - names:
        del registry.MODELS[name]


def find_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def find_commands(blocks, program):
    commands = [shlex.split(line, comments=True) for line in "".join(blocks).splitlines()]
    return [command[1:] for command in commands if command[0] == program]


def run_commands(blocks, step_count):
    for command in find_commands(blocks, "rotinv"):
        if command[0] == "fit":
            command += [f"--model.options={SMALL_MODELS[command[2]]}", "--model.sweep_size=0"]
            command += [f"--trainer.max_steps={step_count}", "--model.lr=0.02"]
            command += ["--data.crop_size=32"] * (command[4] != "image_folder")
        if command == ["example", "."]:
            write_example(Path(), 192)  # Smaller than the command's.
        else:
            run_cli(*command)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if find_blocks(p, "python")], ids=lambda p: p.name
)
def test_python_examples_run(page):
    rng = np.random.default_rng(0)
    for split in ("training_data", "test_data"):
        for index in range(5):
            mask = np.array([[0, 255, 0], [0, 0, 255]], "uint8")[rng.integers(2, size=(2, 2))]
            mask = mask.repeat(32, 0).repeat(32, 1)
            image = mask // 2 + rng.integers(30, 120, mask.shape, "uint8")
            write_image(f"deepglobe/data/{split}/images/{index}_sat.jpg", image)
            write_image(f"deepglobe/data/{split}/masks/{index}_mask.png", mask)
    code = "\n".join(find_blocks(page, "python"))
    assert "assert" in code
    exec(code, {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists()
        headings = (
            re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE) if anchor else [""]
        )
        assert anchor in [
            re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings
        ]


def test_readme_make_targets_run_the_pipeline_and_the_tests():
    targets = find_commands(find_blocks(README, "sh"), "make")
    plans = [run_subprocess("make", "-n", *target, cwd=ROOT).stdout for target in targets]
    assert "dvc repro" in plans[0] and "pytest" in plans[1]


def test_readme_commands_run():
    rng = np.random.default_rng(0)
    for index in range(10):
        for name in ("photos/field", "photos/forest", "scenes/images"):
            write_image(f"{name}/{index}.png", rng.integers(0, 255, (32, 32, 3), "uint8"))
        write_image(f"scenes/masks/{index}.png", rng.integers(0, 2, (32, 32), "uint8"))
    run_commands(find_blocks(README, "sh"), step_count=1)
    assert read_band("maps/ortho.tif").shape == (192, 192)
    assert Path("runs/photos/metrics.json").exists() and Path("model.onnx").exists()


def test_walk_through_gives_an_accurate_map():
    run_commands(find_blocks(ROOT / "docs/maps.md", "sh")[:1], step_count=150)
    assert (
        read_json("assessment/metrics.json")["miou"]
        > 0.8
        < read_json("runs/demo/metrics.json")["test/miou"]
    )
    # Both score the same pixels: the test ground.
    assessed = np.loadtxt("assessment/confusion.csv", delimiter=",", skiprows=1, usecols=(1, 2))
    assert (assessed.sum(1) == np.sum(read_json("runs/demo/details.json")["confusion"], 1)).all()
    assert Path("maps/ortho.gpkg").exists()


def test_results_equal_what_the_summaries_generate(monkeypatch):
    monkeypatch.chdir(ROOT)
    files = runpy.run_path("results/generate.py")["generate_files"]()
    assert set(Path("docs/results").iterdir()) == {p for p in files if p.parent.name == "results"}
    for path, content in files.items():
        assert path.read_bytes() == content, f"{path} is outdated; run `make results`"
    assert "| fpn_fast" in files[Path("README.md")].decode()


def test_each_summary_is_a_run_of_the_profile():
    listed = {f"{run.model}/{run.name}.summary.json" for run in Sweep("laptop").list_runs()}
    directory = ROOT / "results/laptop"
    stored = {path.relative_to(directory).as_posix() for path in directory.rglob("*.json")}
    assert stored and stored <= listed
