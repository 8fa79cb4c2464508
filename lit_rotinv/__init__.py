"""Image models whose answer does not depend on the image's orientation."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lit_rotinv.evaluation.assessment import assess
    from lit_rotinv.evaluation.audit import audit
    from lit_rotinv.evaluation.equivariance import convert
    from lit_rotinv.inference.arrays import predict_array
    from lit_rotinv.inference.export import export
    from lit_rotinv.inference.prediction import predict
    from lit_rotinv.models.registry import create_model, list_models, register_model
    from lit_rotinv.nn import fold, symmetrize
    from lit_rotinv.tracking.loading import load
    from lit_rotinv.training.api import fit

__all__ = [
    "assess",
    "audit",
    "convert",
    "create_model",
    "export",
    "fit",
    "fold",
    "list_models",
    "load",
    "predict",
    "predict_array",
    "register_model",
    "symmetrize",
]

os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")

# Imported on first use, so that `rotinv --help` does not import torch.
_LAZY_IMPORTS = {
    "assess": "evaluation.assessment",
    "audit": "evaluation.audit",
    "convert": "evaluation.equivariance",
    "create_model": "models.registry",
    "export": "inference.export",
    "fit": "training.api",
    "fold": "nn",
    "list_models": "models.registry",
    "load": "tracking.loading",
    "predict": "inference.prediction",
    "predict_array": "inference.arrays",
    "register_model": "models.registry",
    "symmetrize": "nn",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_IMPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY_IMPORTS[name]}"), name)
