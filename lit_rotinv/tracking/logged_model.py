"""A run's best checkpoint as an MLflow model with a signature."""

import copy
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lit_rotinv.inference.engine import wrap_model
from lit_rotinv.inference.export import describe_preprocessing, make_signature
from lit_rotinv.models.checkpoint import NormalizedModel, load_model
from lit_rotinv.presets import PACKAGE_DIRECTORY

# The model carries this package's code, so that serving it installs only these.
REQUIREMENTS = (
    "filelock", "numpy", "pillow", "platformdirs", "pyyaml", "rasterio",
    "segmentation-models-pytorch", "shapely", "timm", "torch", "tqdm",
)  # fmt: skip


def save_model(model: NormalizedModel, checkpoint_path: Path, directory: Path) -> None:
    """Write `model`, whose weights are those in `checkpoint_path`, as an MLflow model."""
    import mlflow.pyfunc

    options = {
        "signature": make_signature(model),
        "pip_requirements": [f"{name}=={version(name).partition('+')[0]}" for name in REQUIREMENTS],
        "code_paths": [str(PACKAGE_DIRECTORY)],
        "metadata": describe_preprocessing(model),
    }
    if model.spec.module_name:
        mlflow.pyfunc.save_model(directory, __name__, str(checkpoint_path), **options)
    else:
        # Only a pickle can rebuild a user's network. `load` never reads it.
        wrapper = PyfuncModel(copy.deepcopy(model).cpu().eval())
        python_model = type(
            "UserModel", (mlflow.pyfunc.PythonModel,), {"predict": wrapper.predict_with_context}
        )
        mlflow.pyfunc.save_model(directory, python_model=python_model(), **options)


class PyfuncModel:
    """Maps float32 (N, bands, H, W) physical values to `{"logits": ...}`, as an export does."""

    def __init__(self, model: NormalizedModel) -> None:
        self.model = model

    def predict(self, model_input: Any, params: Any = None) -> dict[str, Any]:
        images = model_input["images"] if isinstance(model_input, dict) else model_input
        logits = wrap_model(self.model)(torch.from_numpy(np.array(images, np.float32)))
        return {"logits": logits.numpy()}

    def predict_with_context(self, context, model_input, params=None):  # type: ignore[no-untyped-def]
        # MLflow would derive a schema from annotations.
        return self.predict(model_input)


def _load_pyfunc(path: str) -> PyfuncModel:
    """MLflow's entry point."""
    return PyfuncModel(load_model(path))
