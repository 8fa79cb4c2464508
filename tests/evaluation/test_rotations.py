import pytest
import torch
from sklearn import metrics
from torch import nn

import lit_rotinv
from lit_rotinv.datasets.info import IGNORE_INDEX, Batch, DataInfo
from lit_rotinv.evaluation import scores
from lit_rotinv.evaluation.metrics import Evaluation
from lit_rotinv.evaluation.rotations import Predictor
from lit_rotinv.inference.engine import Engine
from lit_rotinv.inference.tiler import Tiler
from lit_rotinv.tasks.segmentation import Segmentation


def make_predictor(function, *arguments):
    return Predictor(Engine(function, torch.device("cpu")), *arguments)


def make_info(task, classes, size):
    return DataInfo("hand", task, classes, [1] * len(classes), [0], [1], [0, 1], {"test": size}, "")


def test_iou_keeps_predictions_of_the_unscored_class_as_misses():
    confusion = scores.compute_confusion(
        torch.tensor([0, 6, 1, 1, 0]), torch.tensor([0, 0, 1, 1, -1]), 7
    )
    assert scores.mean_iou(confusion, list(range(6))) == 0.75


@pytest.mark.parametrize("seed", range(5))
def test_scores_agree_with_scikit_learn(seed):
    torch.manual_seed(seed)
    target, predicted = torch.randint(5, (60,)), torch.randint(1, 6, (60,))
    confusion, macro = (
        scores.compute_confusion(predicted, target, 8),
        {"average": "macro", "zero_division": 0},
    )
    assert scores.accuracy(confusion) == pytest.approx(metrics.accuracy_score(target, predicted))
    summary = scores.summarize_confusion(confusion, "abcdefgh", list(range(8)))
    assert summary["macro_f1"] == pytest.approx(metrics.f1_score(target, predicted, **macro))
    assert summary["macro_precision"] == pytest.approx(
        metrics.precision_score(target, predicted, **macro)
    )
    assert scores.mean_iou(confusion, list(range(8))) == pytest.approx(
        metrics.jaccard_score(target, predicted, **macro)
    )


def test_drop_and_changes_of_a_hand_worked_classifier():
    def detect_top_row(images):  # Class 1 if the top row is lit.
        lit = images[:, 0, 0].sum(1)
        return torch.stack([torch.full_like(lit, 0.5), lit], 1)

    images = torch.zeros(2, 1, 5, 5)
    images[0, 0, 0, 2] = 1
    evaluation = Evaluation(
        make_predictor(detect_top_row), make_info("classification", ["a", "b"], 2), "test", 1
    )
    evaluation.update(Batch(images, torch.tensor([1, 0]), torch.arange(2)))
    flat, details = evaluation.compute()
    assert (flat["test/accuracy"], flat["test/accuracy_right_angles"]) == (1, 0.5)
    assert flat["test/drop_percent"] == flat["test/changed_percent"] == 50
    assert flat["test/accuracy_any_angle_upright"] == 1 > flat["test/accuracy_any_angle"]
    assert flat["test/any_angle_size"] == 1 and details["scores"][:19:9] == [1, 0, 0]


def test_perfect_segmenter_stays_perfect_at_every_angle():
    labels = torch.zeros(1, 80, 100, dtype=torch.uint8)
    labels[:, :30, 45:] = 1
    images = labels[:, None].float()
    images[..., 60:, :10], labels[:, 50:, 40:50] = torch.nan, IGNORE_INDEX
    predictor = make_predictor(lambda x: torch.cat([1 - x, x], 1).nan_to_num(), Tiler(128), 2)
    evaluation = Evaluation(predictor, make_info("segmentation", ["a", "b"], 1), "test", 1)
    evaluation.update(Batch(images, labels, torch.arange(1)))
    flat, details = evaluation.compute()
    assert flat["test/miou_right_angles"] == 1 and min(details["scores"]) > 0.99
    assert torch.tensor(details["confusion"]).sum() == 8000 - 200 - 300


def test_bootstrap_is_paired():
    scenes = torch.randint(1, 50, (1, 20, 2, 2))
    assert scores.bootstrap_paired_difference(scenes, scenes, [0, 1]) == (0, 0, 0)
    mean, low, high = scores.bootstrap_paired_difference(
        scenes * torch.eye(2).long(), scenes, [0, 1]
    )
    assert (
        mean == pytest.approx(1 - scores.mean_iou(scenes.sum((0, 1)), [0, 1]))
        and 0 < low < mean < high
    )


def test_losses_leave_out_unlabelled_pixels():
    task = Segmentation(name="unet_ring", options={"width": 2}, class_weights=[1, 3], dice=0)
    task.build_model(make_info("segmentation", ["a", "b"], 1))
    logits, labels = torch.randn(1, 2, 1, 3), torch.tensor([[[0, 1, IGNORE_INDEX]]])
    expected = nn.functional.cross_entropy(
        logits, labels, torch.tensor([1.0, 3]), ignore_index=IGNORE_INDEX
    )
    assert task.compute_loss(logits, labels) == pytest.approx(expected)
    assert task.compute_loss(logits, torch.full_like(labels, IGNORE_INDEX)) == 0
    assert task.compute_dice_loss(torch.full((1, 2, 1, 3), 0.5), labels) == 0.5


def test_audit_finds_the_first_layer_that_breaks_equivariance():
    model = nn.Sequential(
        lit_rotinv.nn.RingConv2d(1, 4, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(4, 3, 3, padding=1, bias=False),
    )
    images = torch.randn(3, 1, 20, 24)
    result = lit_rotinv.audit(model, images)
    assert result.first_breaking_layer == "2" and result.changed_percent[90] > 5
    assert len(result.examples) == 3 and not result.scores and model.training
    exact = lit_rotinv.symmetrize(model)
    result = lit_rotinv.audit(exact, images, exact(images).argmax(1), angles=[90, 180])
    assert result.first_breaking_layer is None and not result.examples
    assert result.changed_percent == {0: 0, 90: 0, 180: 0} and result.scores[90] == 1


def test_shift_changes_nothing_for_a_pixelwise_model_but_noise_does():
    predictor, images = (
        make_predictor(lambda x: torch.cat([x, -x], 1)),
        torch.rand(1, 1, 64, 64) - 0.5,
    )
    noisy, shifted = predictor.predict_perturbed(images, predictor(images))
    assert torch.equal(shifted.predicted, shifted.upright)
    assert 0.002 < (noisy.predicted != noisy.upright).float().mean() < 0.02


def test_noise_is_two_percent_of_each_band():
    predictor = make_predictor(nn.Identity())
    images = torch.randn(1, 2, 64, 64) * torch.tensor([1, 1000]).view(2, 1, 1)
    noisy, _ = predictor.predict_perturbed(images, predictor(images))
    assert (noisy.images - images).std((0, 2, 3)).tolist() == pytest.approx([0.02, 20], rel=0.1)


def test_no_pixel_outside_the_disc_is_counted_at_any_angle():
    predict, images = make_predictor(torch.nn.Identity()), torch.rand(1, 2, 64, 64)
    offsets = torch.arange(64) - 31.5
    radius = offsets.hypot(offsets[:, None])
    for prediction in predict.predict_rotated(images, None, predict(images), (0, 30, 45, 90, 200)):
        assert not prediction.valid_mask[0][radius > 33].any()
        assert prediction.valid_mask[0][radius < 30].all()
