"""Imports run one way, and inference does not load the training libraries."""

import ast
import sys

import pytest
from helpers import ROOT, run_subprocess

LAYERS = [
    "errors", "presets", "hardware", "nn", "io", "plotting", "datasets", "models", "inference",
    "evaluation", "tracking", "tasks", "training", "reports", "commands", "cli",
]  # fmt: skip


def list_imports(directory):
    for path in (ROOT / directory).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                yield from ((path, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ((path, f"{node.module}.{alias.name}") for alias in node.names)


def test_each_package_imports_only_earlier_layers():
    for path, module in list_imports("lit_rotinv"):
        part = path.relative_to(ROOT / "lit_rotinv").parts[0].removesuffix(".py")
        if module.startswith("lit_rotinv.") and not part.startswith("__"):
            used = module.split(".")[1]
            assert LAYERS.index(used) <= LAYERS.index(part), f"{path} imports {module}"


def test_nn_needs_torch_alone():
    for path, module in list_imports("lit_rotinv/nn"):
        allowed = module.split(".")[0] in {"torch", *sys.stdlib_module_names}
        assert allowed or module.startswith("lit_rotinv.nn"), f"{path} imports {module}"


def test_library_never_imports_data_modules():
    for path, module in list_imports("lit_rotinv"):
        assert not module.startswith("data_modules"), f"{path} imports {module}"


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        ("import lit_rotinv.cli, lit_rotinv.commands.sweep", "torch"),
        (
            "from lit_rotinv import create_model, export, fold, load, predict, predict_array",
            "lightning mlflow timm",
        ),
    ],
)
def test_slow_libraries_are_not_loaded(code, absent):
    loaded = run_subprocess(
        sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"
    ).stdout.split()
    assert not set(absent.split()) & set(loaded)
