"""The tasks without `fit`."""

import csv
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import CSVLogger

import lit_rotinv
from data_modules.images.mnist import Digits
from data_modules.scenes.synthetic import SyntheticScenes
from lit_rotinv.tasks.classification import Classification
from lit_rotinv.tasks.segmentation import Segmentation, compute_consistency_loss


@pytest.mark.parametrize("score_name", ["accuracy", "miou"])
def test_task_trains_and_logs_under_plain_trainer(tmp_path, score_name):
    if score_name == "accuracy":
        task = Classification(name="nin_ring", options={"width": 0.05}, sweep_size=1)
        data = Digits(train_size=96, batch_size=32)
    else:
        task = Segmentation(name="unet_ring", options={"width": 2, "depth": 1}, sweep_size=1)
        data = SyntheticScenes(scenes=12, scene_size=64, crop_size=32, epoch_steps=3)
    logger = CSVLogger(tmp_path)
    trainer = Trainer(accelerator="cpu", max_epochs=2, logger=logger, enable_progress_bar=False)
    trainer.fit(task, data)
    (scores,) = trainer.test(task, data, verbose=False)
    with Path(logger.log_dir, "metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    for key, expected in {
        "train/loss_step": [1, 2, 3, 4, 5, 6],
        "train/loss": [3, 6],
        f"val/{score_name}": [3, 6],
        f"test/{score_name}": [6],
    }.items():
        assert [int(row["step"]) for row in rows if row[key]] == expected
    assert scores["test/changed_percent"] == 0
    loaded = lit_rotinv.load(trainer.checkpoint_callback.best_model_path)
    torch.testing.assert_close(loaded.state_dict(), task.model.state_dict())


@pytest.mark.parametrize(
    ("name", "task_class"), [("digits", Classification), ("scenes", Segmentation)]
)
def test_fine_tuning_matches_output_layer_by_class_name(trained, name, task_class):
    source = lit_rotinv.load(trained / "runs" / name)
    order = [2, 0, 3, 1]
    classes = [*(source.data.classes[index] for index in order), "new"]
    task = task_class(name=source.name, init_from=trained / "runs" / name)
    task.build_model(replace(source.data, classes=classes))
    images = 255 * torch.rand(2, len(source.mean), 32, 32)
    torch.testing.assert_close(task.eval()(images)[:, :4], source(images)[:, order])


def test_dice_loss_averages_over_present_classes():
    labels = torch.tensor([[[0, 0, 1, 255]]])
    probabilities = torch.eye(3)[[0, 1, 1, 2]].T.reshape(1, 3, 1, 4)
    # Dice is 2 / 3 for both present classes.
    loss = Segmentation(name="unet").compute_dice_loss(probabilities, labels)
    assert float(loss) == pytest.approx(1 / 3)


def test_consistency_loss_is_zero_only_for_equivariant_predictions():
    upright = torch.randn(2, 3, 16, 16, generator=torch.Generator().manual_seed(0)).softmax(1)
    degrees = torch.tensor([90.0, 90.0])
    assert compute_consistency_loss(upright, upright.rot90(1, (2, 3)), degrees) < 1e-9
    assert compute_consistency_loss(upright, upright.rot90(-1, (2, 3)), degrees) > 0.1
    # Two different certain classes are at a squared distance of 2.
    first, second = torch.eye(2).view(2, 1, 2, 1, 1).expand(-1, -1, -1, 16, 16)
    assert compute_consistency_loss(first, second, degrees[:1] / 2) == pytest.approx(2)


@pytest.mark.parametrize("is_pretrained", [True, False])
def test_only_a_pretrained_encoder_is_frozen(is_pretrained):
    options = {"encoder": "test_resnet", "pretrained": is_pretrained, "width": 8}
    task = Segmentation(
        name="fpn_fast", options=options, encoder_lr_share=0, freeze_norm=True, consistency=1
    )
    data = SyntheticScenes(scenes=12, scene_size=64, crop_size=32, epoch_steps=2)
    task.build_model(data.info, load_weights=False)
    initial = {key: value.clone() for key, value in task.state_dict().items()}
    Trainer(
        accelerator="cpu", max_epochs=2, val_check_interval=1, logger=False,
        enable_checkpointing=False, enable_progress_bar=False,
    ).fit(task, data)  # fmt: skip
    changed = {key for key, value in task.state_dict().items() if not value.equal(initial[key])}
    assert changed == {key for key in initial if not (is_pretrained and ".encoder." in key)}
