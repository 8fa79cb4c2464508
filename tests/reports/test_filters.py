import pytest
import torch

from lit_rotinv.datasets.info import DataInfo
from lit_rotinv.models.checkpoint import NormalizedModel
from lit_rotinv.models.registry import MODELS
from lit_rotinv.reports.filters import compute_feature_maps, plot_feature_maps


def build_model(name, **options):
    info = DataInfo("random", MODELS[name].task, ["a", "b"], [1, 1], [0.0], [1.0], [0, 1], {}, "")
    return NormalizedModel(name, options, info, load_pretrained=False).eval()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("nin_schmid", {"width": 0.1}),
        ("sift_invariant", {}),
        ("steerable", {}),
        ("unet_steerable", {}),
        ("resnet_invariant", {"encoder": "test_resnet"}),
        ("fpn_fast", {"encoder": "test_resnet"}),
        ("fpn_fast", {"encoder": "test_resnet", "mode": "canonical"}),
    ],
)
def test_feature_map_of_exact_model_is_equivariant(name, options):
    image = torch.randn(1, 32, 32)
    upright, rotated = compute_feature_maps(build_model(name, **options), image)
    assert not torch.equal(upright, image[0])
    assert (rotated - upright.rot90()).abs().max() < 1e-3 * upright.std()


def test_figure_explains_each_difference():
    models = {name: build_model(name, width=0.1) for name in ("nin_cnn", "nin_ring")}
    axes = plot_feature_maps(models, torch.randn(1, 28, 28)).axes
    assert "not an exact model" in axes[4].get_xlabel()
    assert "zero" in axes[9].texts[0].get_text()
