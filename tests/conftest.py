import os
import shutil
import tempfile

# Set before the packages are imported, and inherited by the commands that tests start.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["XDG_CACHE_HOME"] = CACHE = tempfile.mkdtemp(prefix="rotinv-tests-")
os.environ["HF_HUB_OFFLINE"] = "1"
for name in ("MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_NAME", "DVC_ROOT"):
    os.environ.pop(name, None)

from contextlib import chdir  # noqa: E402

import pytest  # noqa: E402
import torch  # noqa: E402
from helpers import DIGITS, SCENES, run_cli  # noqa: E402


def pytest_unconfigure():
    shutil.rmtree(CACHE, ignore_errors=True)


@pytest.fixture(autouse=True)
def seed_torch():
    torch.set_num_threads(1)
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return request.param


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A project directory with a store and two finished runs: runs/digits and runs/scenes."""
    root = tmp_path_factory.mktemp("trained")
    with chdir(root):
        run_cli("fit", *DIGITS, "--run_dir", "runs/digits")
        run_cli("fit", *SCENES, "--run_dir", "runs/scenes")
    return root


@pytest.fixture
def project(trained, tmp_path, monkeypatch):
    """The current directory is a copy of `trained`, which is also a test of moving a project."""
    shutil.copytree(trained, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path
