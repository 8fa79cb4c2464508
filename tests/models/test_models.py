"""One contract for every preset."""

import pytest
import segmentation_models_pytorch as smp
import torch
import yaml
from helpers import compute_rotation_error
from torch import nn
from torch._dynamo.testing import CompileCounter

from lit_rotinv import create_model, fold
from lit_rotinv.errors import InputError
from lit_rotinv.hardware import full_precision
from lit_rotinv.models.registry import MODELS, resolve_options
from lit_rotinv.models.unet import smp as rotinv_smp
from lit_rotinv.nn import BasisConv2d, GroupConv2d
from lit_rotinv.presets import list_presets

EXACT = {
    "nin_schmid", "nin_ring", "sift_invariant", "steerable", "resnet_invariant", "unet_ring",
    "unet_steerable", "unet_pretrained", "fpn_fast", "fpn_accurate",
}  # fmt: skip
every_model = pytest.mark.parametrize("name", MODELS)


def build_model(name, small=True):
    options = {"pretrained": False} if "pretrained" in resolve_options(name, {}) else {}
    if small and name.startswith("unet") and not options:
        options = {"width": 4}
    if small and name == "resnet_invariant":
        options["min_side"] = 32
    if small and name == "steerable":
        options = {"fields": [3] * len(resolve_options(name, {})["fields"]), "readout": 6}
    if small and name.startswith("fpn"):
        # The smallest member of each preset's encoder family.
        encoder = "mobilenetv3_small_050" if name == "fpn_fast" else "convnext_atto"
        options |= {"encoder": encoder, "width": 8}
    if small and name in ("resnet_invariant", "unet_pretrained"):
        options["encoder"] = "resnet10t"
    return create_model(name, 3, 5, **options)


def run_training_step(model, optimizer, dtype=None):
    device = next(model.parameters()).device
    with torch.autocast(device.type, torch.bfloat16, enabled=dtype is not None):
        logits = model.train()(torch.randn(3, 3, 32, 32).to(device))
    labels = torch.randint(5, (3, *logits.shape[2:])).to(device)
    loss = nn.functional.cross_entropy(logits.float(), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss


def test_each_model_has_a_preset_of_its_name_and_task():
    assert set(list_presets("model")) == set(MODELS)
    for name, path in list_presets("model").items():
        preset = yaml.safe_load(path.read_text())["model"]
        assert preset["init_args"]["name"] == name and MODELS[name].task in preset["class_path"]


@every_model
def test_rotation_error_within_tolerance(name, device):
    model = build_model(name).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.momentum = 1.0
    for trained in (False, True):
        for size in [(32, 32), (33, 33), (28, 37)]:
            images = (torch.randn(2, 3, *size) + 2 * torch.randn(2, 3, 1, 1)).to(device)
            error = compute_rotation_error(model.float().eval(), images)
            if name in EXACT:
                assert error < 1e-4
                assert compute_rotation_error(model.double(), images[:1].double()) < 1e-10
            elif trained:
                assert error > 1e-3
        for _ in range(0 if trained else 2):
            run_training_step(model.float(), optimizer)
    assert MODELS[name].exact == (name in EXACT)


@every_model
def test_trains_in_bf16_and_keeps_one_state_dict(name, device):
    model = build_model(name).to(device)
    loss = run_training_step(model, torch.optim.SGD(model.parameters(), 0.01), torch.bfloat16)
    assert loss.isfinite() and all(
        p.grad is not None and p.grad.isfinite().all() for p in model.parameters()
    )
    in_training = {key: value.clone() for key, value in model.state_dict().items()}
    torch.testing.assert_close(dict(model.eval().state_dict()), in_training, rtol=0, atol=0)
    other, images = build_model(name).to(device).eval(), torch.randn(2, 3, 32, 32).to(device)
    other.load_state_dict(in_training)
    assert torch.equal(other(images), model(images))


@every_model
def test_folds_and_compiles_to_the_same_function(name, device):
    model, images = build_model(name).eval(), torch.randn(2, 3, 32, 32)
    on_cpu = model(images)
    model, images = model.to(device), images.to(device)
    folded = fold(model)
    assert not any(isinstance(module, BasisConv2d | GroupConv2d) for module in folded.modules())
    torch.compiler.reset()
    counter = CompileCounter()
    with full_precision(images.device):
        for same in (model, folded, torch.compile(model, backend=counter, fullgraph=True)):
            torch.testing.assert_close(same(images).cpu(), on_cpu, rtol=1e-3, atol=1e-5)
    assert counter.frame_count == 1


@every_model
def test_default_options_build(name):
    assert list(build_model(name, small=False).parameters())


@pytest.mark.parametrize("encoder", ["test_vit", "swin_tiny_patch4_window7_224"])
@pytest.mark.parametrize("name", ["resnet_invariant", "unet_pretrained", "fpn_fast"])
def test_fixed_size_encoder_takes_other_sizes(name, encoder):
    if (name, encoder) == ("unet_pretrained", "test_vit"):
        # smp's U-Net needs features at several strides.
        with pytest.raises(InputError, match="test_vit"):
            create_model(name, 3, 5, encoder=encoder, pretrained=False)
        return
    model = create_model(name, 3, 5, encoder=encoder, pretrained=False, mode=None).eval()
    with torch.no_grad():
        shape = model(torch.randn(1, 3, 64, 96)).shape
    assert shape == ((1, 5) if name == "resnet_invariant" else (1, 5, 64, 96))


def test_smp_efficientnet_has_no_unused_trainable_parameter():
    model = create_model("unet_pretrained", 3, 5, encoder="efficientnet-b0", pretrained=False)
    model(torch.randn(2, 3, 32, 32)).sum().backward()
    assert not [key for key, p in model.named_parameters() if p.requires_grad and p.grad is None]


@pytest.mark.parametrize(
    "decoder", ["unet", "unetplusplus", "fpn", "linknet", "pspnet", "deeplabv3plus", "pan"]
)
def test_schmid_encoder_works_under_smp_decoders(decoder):
    model = smp.create_model(decoder, "rotinv_schmid", None, in_channels=4, classes=3).eval()
    assert model(torch.randn(1, 4, 128, 128)).shape == (1, 3, 128, 128)
    assert isinstance(model.encoder, rotinv_smp.SmpEncoder)


def test_the_thesis_unets_are_smp_models():
    assert isinstance(build_model("unet_schmid"), smp.base.SegmentationModel)


def test_fashion_parameter_counts_match_formula():
    trunk, output = 32 * 10 + 64 * (32 * 9 + 1), 128 * 10 + 10
    for name, features in (("pool_max", 64 * 12 * 12), ("sift_cnn", 64 * 128)):
        model = create_model(name, 1, 10, layout="fashion")
        assert sum(p.numel() for p in model.parameters()) == trunk + 128 * (features + 1) + output


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("nin_rng", {}, "no model 'nin_rng'"),
        ("resnet_invariant", {"encoder": "resnet18.a1_in1"}, "unknown weight tag.*a1_in1k"),
        ("fpn_fast", {"encoder": "resnet18.a1_in1"}, "unknown weight tag"),
        ("unet", {"widht": 8}, "no option 'widht'"),
        ("resnet_invariant", {"encoder": "hf-hub:someone/model"}, "not in timm"),
    ],
)
def test_invalid_name_or_option_is_rejected(name, options, message):
    with pytest.raises(InputError, match=message):
        create_model(name, 3, 2, **options)
