"""Settings for several processes and GPUs, as far as one CPU process can check them."""

import pytest
import timm
import torch
from helpers import DIGITS
from torch import nn
from torch.utils.data import TensorDataset

from lit_rotinv.hardware import full_precision, get_launcher_ranks
from lit_rotinv.training.config import TrainingConfig
from lit_rotinv.training.layer_sync import TimmSyncBatchNorm
from lit_rotinv.training.user_data import UserData

SLURM = {"SLURM_NTASKS": 1, "SLURM_STEP_NUM_TASKS": 1, "SLURM_PROCID": 0, "SLURM_LOCALID": 0}
TORCHRUN = {"TORCHELASTIC_RUN_ID": "a", "RANK": 1, "WORLD_SIZE": 2, "LOCAL_RANK": 1}


def test_sync_batch_norm_keeps_activations_and_reverts():
    model = timm.create_model("mobilenetv3_small_050", num_classes=3)
    images = torch.randn(4, 3, 32, 32)
    for _ in range(20):
        model(images)
    expected = model.eval()(images)
    types = [type(module) for module in model.modules()]
    parameters = list(model.parameters())
    plugin = TimmSyncBatchNorm()
    converted = plugin.apply(model).eval()
    assert isinstance(converted.bn1, nn.SyncBatchNorm)
    torch.testing.assert_close(converted(images), expected)
    converted.bn1.running_mean = converted.bn1.running_mean + 1
    expected = converted(images)
    reverted = plugin.revert(converted)
    assert [type(module) for module in reverted.modules()] == types
    assert all(a is b for a, b in zip(reverted.parameters(), parameters, strict=True))
    torch.testing.assert_close(reverted(images), expected)


def test_processes_divide_user_data_without_overlap(monkeypatch):
    def make_dataset(sample_count):
        images = torch.arange(float(sample_count)).reshape(-1, 1, 1, 1)
        return TensorDataset(images, torch.arange(sample_count) % 2)

    sizes = {"train": 12, "val": 1, "test": 5}
    data = UserData.wrap({split: make_dataset(n) for split, n in sizes.items()}, batch_size=2)
    for split, sample_count in sizes.items():
        batches = []
        for rank in range(2):
            monkeypatch.setattr(data, "get_rank_and_world_size", lambda rank=rank: (rank, 2))
            batches.append(list(getattr(data, f"{split}_dataloader")()))
        assert len(batches[0]) == len(batches[1])
        values = torch.cat([batch.images.flatten() for part in batches for batch in part])
        assert sorted(values.tolist()) == list(range(sample_count))


def test_torchrun_takes_precedence_inside_slurm_job(monkeypatch):
    config = TrainingConfig([*DIGITS, "--trainer.devices=2", "--trainer.accelerator=cpu"])
    # Lightning keeps the rank in a global.
    for module in ("lightning_utilities.core.rank_zero", "lightning.fabric.utilities.rank_zero"):
        monkeypatch.setattr(f"{module}.rank_zero_only.rank", 0)
    for name, value in (SLURM | TORCHRUN | {"SLURM_JOB_NAME": "job"}).items():
        monkeypatch.setenv(name, str(value))
    trainer = config.create_trainer([])
    assert (trainer.global_rank, trainer.world_size) == (1, 2)
    assert get_launcher_ranks() == (1, 2, 1)


@pytest.fixture
def tf32_backends():
    backends = (torch.backends.cudnn.conv, torch.backends.cuda.matmul)
    previous = [backend.fp32_precision for backend in backends]
    for backend in backends:
        backend.fp32_precision = "tf32"
    yield backends
    for backend, precision in zip(backends, previous, strict=True):
        backend.fp32_precision = precision


def test_full_precision_disables_and_restores_tf32(tf32_backends):
    with pytest.raises(KeyError), torch.autocast("cpu"), full_precision(torch.device("cpu")):
        assert [backend.fp32_precision for backend in tf32_backends] == ["ieee"] * 2
        assert nn.Linear(2, 2)(torch.ones(2)).dtype == torch.float32
        raise KeyError
    assert [backend.fp32_precision for backend in tf32_backends] == ["tf32"] * 2
