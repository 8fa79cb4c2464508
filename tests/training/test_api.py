"""Training from Python, and the user's own models and data."""

import shutil
import sys
from pathlib import Path

import albumentations
import mlflow
import numpy as np
import pytest
import torch
import yaml
from helpers import SCENES, compute_rotation_error, read_json, run_cli, write_image
from torch import nn
from torch.utils.data import TensorDataset

import lit_rotinv
from lit_rotinv.errors import InputError
from lit_rotinv.models.registry import MODELS
from lit_rotinv.training.user_data import UserData

SHORT = {"trainer.max_steps": 2, "model.sweep_size": 0, "trainer.precision": 32}
SCENE_OVERRIDES = SHORT | {"data.scenes": 12, "data.scene_size": 64, "data.crop_size": 32}
USER_PACKAGE = """
import torch
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader, TensorDataset


def build(in_channels, num_classes, size=3):
    return torch.nn.Conv2d(in_channels, num_classes, size, padding="same")


class Module(LightningDataModule):
    def __init__(self, sample_count: int = 4):
        super().__init__()
        images = torch.rand(sample_count, 2, 32, 32, generator=torch.Generator().manual_seed(0))
        self.dataset = TensorDataset(images, (images[:, 0] > 0.5).long())

    def train_dataloader(self):
        return DataLoader(self.dataset, 2)

    val_dataloader = test_dataloader = train_dataloader
"""


@pytest.fixture(autouse=True)
def isolate_registry(project, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    names = set(MODELS)
    yield
    sys.modules.pop("user_package", None)
    for name in MODELS.keys() - names:
        del MODELS[name]


def build_classifier(in_channels=1, num_classes=2):
    layers = (nn.Conv2d(in_channels, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, num_classes))
    return nn.Sequential(*layers)


def make_dataset(seed=0):
    images = torch.rand(40, 1, 8, 8, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(images, torch.arange(40) % 2)


def test_preset_gives_weights_of_command_line():
    overrides = {
        "data.train_size": 320, "model.options.width": 0.08, "trainer.max_epochs": 4,
        "model.sweep_size": 2, "trainer.precision": 32,
    }  # fmt: skip
    run = lit_rotinv.fit("nin_ring", "digits", run_dir="runs/a", overrides=overrides)
    assert run.run_dir == Path("runs/a") and run.metrics == read_json("runs/a/metrics.json")
    assert not run.model.training
    torch.testing.assert_close(run.model.state_dict(), lit_rotinv.load("runs/digits").state_dict())
    assert "finished already" in run_cli("fit", "-c", "runs/a/config.yaml", "--run_dir=runs/a")


def test_torchvision_model_on_torchvision_dataset():
    from torchvision import datasets, models, transforms

    data = datasets.FakeData(60, (3, 32, 32), num_classes=4, transform=transforms.ToTensor())
    network = models.resnet18(num_classes=4)
    run = lit_rotinv.fit(network, {"train": data}, overrides={"trainer.max_epochs": 1})
    print(run.run_dir, run.metrics["test/accuracy"], run.metrics["test/changed_percent"])

    assert run.metrics["test/changed_percent"] == 0
    assert run.model.data.sizes == {"train": 48, "val": 6, "test": 6}
    with pytest.raises(InputError, match="never imports code"):
        lit_rotinv.load(run.run_dir)
    loaded = lit_rotinv.load(run.run_dir, network=models.resnet18(num_classes=4))
    images = torch.rand(2, 3, 32, 32)
    assert torch.equal(loaded(images), run.model(images))
    assert compute_rotation_error(loaded, images) < 1e-4


def test_smp_model_on_torchgeo_data_module():
    rng = np.random.default_rng(0)
    for split in ("training_data", "test_data"):
        for index in range(5):
            mask = np.array([[0, 255, 0], [0, 0, 255]], "uint8")[rng.integers(2, size=(2, 2))]
            mask = mask.repeat(32, 0).repeat(32, 1)
            write_image(f"deepglobe/data/{split}/images/{index}_sat.jpg", mask // 2)
            write_image(f"deepglobe/data/{split}/masks/{index}_mask.png", mask)

    import segmentation_models_pytorch as smp
    from torchgeo.datamodules import DeepGlobeLandCoverDataModule

    data = DeepGlobeLandCoverDataModule(root="deepglobe", batch_size=2, patch_size=64)
    network = smp.Unet("mobilenet_v2", encoder_weights=None, classes=7)
    run = lit_rotinv.fit(network, data, overrides={"trainer.max_epochs": 1})
    print(run.run_dir, run.metrics["test/miou"], run.metrics["test/changed_percent"])

    assert run.metrics["test/changed_percent"] == 0 and run.metrics["train/steps"] == 2
    assert run.model.data.classes[3:5] == ["Forest land", "Water"]
    assert run.model.data.sizes == {"train": 4, "val": 1, "test": 5}
    # torchgeo's own normalization has been applied.
    assert run.model.data.value_range[1] <= 1


@pytest.mark.parametrize("model", ["nin_ring", "module"])
def test_dataset_of_pillow_images(model):
    from torchvision.datasets import FakeData

    data = {"train": FakeData(40, (3, 8, 8), 2)} | {
        "test": FakeData(7, (3, 8, 8), 2, random_offset=40)
    }
    model = build_classifier(3) if model == "module" else model
    run = lit_rotinv.fit(model, data, overrides=SHORT)
    assert run.model.data.sizes == {"train": 36, "val": 4, "test": 7}
    assert run.model.data.value_range == [0, 255] and run.model.data.dtype == "uint8"


@pytest.mark.parametrize("symmetrize", [True, False])
def test_module_is_trained_in_place_and_logged_to_mlflow(project, symmetrize):
    network = build_classifier()
    initial = network[0].weight.clone()
    data = {"train": make_dataset()}
    run = lit_rotinv.fit(network, data, overrides=SHORT, symmetrize=symmetrize)
    assert not torch.equal(network[0].weight, initial)
    images = torch.rand(4, 1, 8, 8)
    loaded = lit_rotinv.load(run.run_dir, network=build_classifier())
    assert (compute_rotation_error(loaded, images) < 1e-4) == symmetrize
    assert torch.equal(loaded(images), network(images)) != symmetrize
    client = mlflow.MlflowClient(f"sqlite:///{project}/mlflow.db")
    record = client.get_run(read_json(run.run_dir / "run.json")["mlflow_run"])
    location = client.get_logged_model(record.outputs.model_outputs[0].model_id).artifact_location
    logits = mlflow.pyfunc.load_model(location).predict({"images": images.numpy()})["logits"]
    torch.testing.assert_close(torch.from_numpy(logits), loaded(images))
    with pytest.raises(InputError, match="does not fit the network"):
        lit_rotinv.load(run.run_dir, network=build_classifier(3))


def test_user_data_resume_only_if_unchanged():
    def fit(seed):
        data = {"train": make_dataset(seed)}
        return lit_rotinv.fit(build_classifier(), data, run_dir="runs/a", overrides=SHORT)

    first, second = fit(0), fit(0)
    assert first.metrics == second.metrics
    torch.testing.assert_close(first.model.state_dict(), second.model.state_dict())
    with pytest.raises(InputError, match="the data have changed"):
        fit(1)


def test_unseeded_transforms_leave_fingerprint_unchanged():
    class ShiftedMasks(TensorDataset):
        def __getitem__(self, index):
            shift = int(np.random.default_rng().integers(32))
            return tuple(tensor.roll(shift, -1) for tensor in super().__getitem__(index))

    dataset = ShiftedMasks(torch.rand(20, 1, 32, 32), torch.randint(2, (20, 32, 32)))
    first, second = (UserData.wrap({"train": dataset}).info for _ in range(2))
    assert first.fingerprint == second.fingerprint


@pytest.mark.parametrize(
    ("data", "overrides", "message"),
    [
        (make_dataset(), {}, "data must be a preset"),
        ({"training": make_dataset()}, {}, "must be train, val and test"),
        ({"train": [torch.rand(1, 8, 8)] * 9}, {}, "a sample must be"),
        ({"train": [(torch.rand(1, 8, 8), 2)] * 9}, {}, "labels go up to 2"),
        ({"train": [(torch.rand(3, 8, 8), 1)] * 9}, {}, "cannot take images"),
        ({"train": [(torch.rand(1, 8, 8), 1)] * 2}, {}, "train data"),
        ({"train": make_dataset()}, {"data.root": "a"}, "root"),
        ({"train": make_dataset()}, {"model.rate": 1}, "rate"),
    ],
)
def test_invalid_data_and_overrides_are_rejected(data, overrides, message):
    with pytest.raises(InputError, match=message):
        lit_rotinv.fit(build_classifier(), data, run_dir="runs/a", overrides=overrides)
    assert not Path("runs/a").exists()


def test_module_on_data_preset():
    network = nn.Conv2d(3, 7, 3, padding=1)
    run = lit_rotinv.fit(network, "synthetic_scenes", overrides=SCENE_OVERRIDES)
    assert run.metrics["test/changed_percent"] == 0
    with pytest.raises(InputError, match="must return logits of shape"):
        lit_rotinv.fit(nn.Conv2d(3, 2, 1), "synthetic_scenes", overrides=SCENE_OVERRIDES)


def test_registered_model_is_listed_trained_and_loaded():
    lit_rotinv.register_model("small", build_classifier, task="classification")
    assert {"small", "nin_ring"} <= set(lit_rotinv.list_models("classification"))
    assert "small" not in lit_rotinv.list_models("segmentation")
    rows = [line.replace(" ", "") for line in run_cli("models").splitlines()]
    for start in ("|small|classification|yes", "|unet|segmentation|no", "|fpn_fast|segm"):
        assert any(row.startswith(start) for row in rows)
    run = lit_rotinv.fit("small", {"train": make_dataset()}, overrides=SHORT)
    assert compute_rotation_error(lit_rotinv.load(run.run_dir), torch.rand(4, 1, 8, 8)) < 1e-4
    for name, task in (("unet", "segmentation"), ("other", "regression")):
        with pytest.raises(InputError, match="must"):
            lit_rotinv.register_model(name, build_classifier, task)


def test_typed_class_paths_are_imported_and_stored_ones_are_not():
    Path("user_package.py").write_text(USER_PACKAGE)
    model = ("--model", "Segmentation", "--model.name", "user_package.build")
    data = ("--data", "user_package.Module", "--data.sample_count=6")
    options = ("--model.options.size=5", "--trainer.max_steps=2", "--model.sweep_size=1")
    run_cli("fit", *model, *data, *options, "--run_dir=runs/a")
    assert read_json("runs/a/run.json")["data"]["sizes"]["test"] == 6
    del sys.modules["user_package"], MODELS["user_package.build"]
    repeat = ("fit", "-c", "runs/a/config.yaml", "--run_dir=runs/a")
    assert "never causes an import" in run_cli(*repeat, fails=True)
    assert "never imports code" in run_cli("test", "runs/a", fails=True)
    with pytest.raises(InputError, match="never imports code"):
        lit_rotinv.load("runs/a")
    assert "user_package" not in sys.modules
    network = ("--network", "user_package.build")
    assert "not imported" in run_cli("test", "runs/a", *network, fails=True)
    run_cli("test", "runs/a", *network, *data, "--out=scores.json")
    assert read_json("scores.json").items() <= read_json("runs/a/metrics.json").items()
    assert "finished already" in run_cli(*repeat, *model, *data)
    shutil.copy("runs/a/config.yaml", "trusted.yaml")
    assert "finished already" in run_cli("fit", "-c", "trusted.yaml", "--run_dir=runs/a")


def test_albumentations_pipeline_from_yaml_and_python():
    def fit(name, pipeline, **options):
        overrides = SCENE_OVERRIDES | {"data.augmentation": pipeline}
        overrides |= {"model.options.width": 2, "model.options.depth": 1}
        run = lit_rotinv.fit(
            "unet_ring", "synthetic_scenes", run_dir=name, overrides=overrides, **options
        )
        return torch.cat([p.flatten() for p in run.model.parameters()])

    def read_weights(name):
        return torch.cat([p.flatten() for p in lit_rotinv.load(name).parameters()])

    expected = fit("python", albumentations.Compose([albumentations.InvertImg(p=1)]))
    assert not torch.equal(fit("none", None), expected)
    run_cli("fit", "-c", "python/config.yaml", "--run_dir=repeated")
    assert torch.equal(read_weights("repeated"), expected)
    settings = {"data": {"init_args": {"augmentation": [{"InvertImg": {"p": 1}}]}}}
    Path("pipeline.yaml").write_text(yaml.safe_dump(settings))
    run_cli("fit", "-c", "none/config.yaml", "-c", "pipeline.yaml", "--run_dir=yaml")
    assert torch.equal(read_weights("yaml"), expected)
    custom = albumentations.Lambda(image=lambda image, **_: 1 - image)
    # config.yaml cannot tell this pipeline from none, so `overwrite` must train again.
    weights = fit("none", albumentations.Compose([custom]), overwrite=True)
    torch.testing.assert_close(weights, expected)
    assert "Invert" in run_cli("fit", *SCENES, "--data.augmentation=[Invert]", fails=True)
