import pytest
import torch

from lit_rotinv.errors import InputError
from lit_rotinv.hardware import resolve_device


@pytest.mark.parametrize(
    ("accelerator", "expected"), [(torch.device("mps"), "mps:0"), (None, "cpu")]
)
def test_default_device_is_any_available_accelerator(monkeypatch, accelerator, expected):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: accelerator)
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
    assert resolve_device(None) == torch.device(expected)
    assert resolve_device("cpu") == torch.device("cpu")


def test_unknown_device_is_rejected():
    with pytest.raises(InputError, match="device 'gpu' is not available"):
        resolve_device("gpu")
