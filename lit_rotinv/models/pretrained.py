"""timm and smp networks with hub weights, made exact by `symmetrize`."""

from typing import Any

import timm
import torch.nn.functional as F
from torch import Tensor, nn

from lit_rotinv.nn import symmetrize


class UpsampleToMinSize(nn.Module):
    """Upsamples by the smallest integer factor that gives both sides `min_size` pixels."""

    def __init__(self, min_size: int) -> None:
        super().__init__()
        self.min_size = min_size

    def forward(self, x: Tensor) -> Tensor:
        factor = -(-self.min_size // min(x.shape[2], x.shape[3]))
        return F.interpolate(x, scale_factor=factor, mode="bilinear") if factor > 1 else x


def get_fixed_input_size(encoder: str) -> tuple[int, int] | None:
    """Return the (height, width) that a timm model requires by default, if it requires one."""
    config = timm.get_pretrained_cfg(encoder)
    return config.input_size[1:] if config and config.fixed_input_size else None


def build_timm_classifier(
    in_channels: int,
    num_classes: int,
    encoder: str = "convnext_tiny.fb_in22k",
    pretrained: bool = True,
    mode: str | None = "average",
    reflections: bool = False,
    min_side: int = 64,
) -> nn.Module:
    """Build any timm classifier.

    Args:
        in_channels: The number of bands.
        num_classes: The number of logits.
        encoder: A name in `timm.list_models()`, optionally with a weight tag.
        pretrained: Whether to download its weights.
        mode: The mode of `symmetrize`, or None for the standard network.
        reflections: Whether it is also invariant to reflections.
        min_side: Images are upsampled to at least this size, which is nearer that of pretraining.
            An encoder with a fixed input size gets that size instead.
    """
    validate_encoder_name(encoder)
    network = timm.create_model(encoder, pretrained, in_chans=in_channels, num_classes=num_classes)
    size = get_fixed_input_size(encoder)
    resize = nn.Upsample(size, mode="bilinear") if size else UpsampleToMinSize(min_side)
    return apply_mode(nn.Sequential(resize, network), mode, reflections)


def build_smp_unet(
    in_channels: int,
    num_classes: int,
    encoder: str = "resnet18",
    pretrained: bool = True,
    mode: str | None = "average",
    reflections: bool = False,
) -> nn.Module:
    """Build smp's U-Net on any timm or smp encoder. See `build_timm_classifier` for the options."""
    network = build_smp_model("unet", in_channels, num_classes, encoder, pretrained)
    return apply_mode(network, mode, reflections)


def build_smp_model(
    architecture: str, in_channels: int, num_classes: int, encoder: str, pretrained: bool
) -> nn.Module:
    """Build one of smp's architectures on a timm or smp encoder."""
    import segmentation_models_pytorch as smp  # Slow to import, and most models do not need it.

    options: dict[str, Any] = {}
    weights: str | bool = "imagenet"
    if encoder not in smp.encoders.encoders or timm.is_model(encoder):
        encoder = encoder.removeprefix("tu-")
        validate_encoder_name(encoder)
        options = get_variable_size_options(encoder)
        encoder = f"tu-{encoder}"
        weights = True
    try:
        network = smp.create_model(
            architecture,
            encoder,
            weights if pretrained else None,
            in_channels,
            num_classes,
            **options,
        )
    except (KeyError, AssertionError, RuntimeError) as error:
        raise ValueError(f"smp cannot build {architecture!r} on {encoder!r}: {error}") from error
    # smp's EfficientNet keeps a head that it never calls, and DDP rejects unused parameters.
    for name in ("_conv_head", "_bn1"):
        getattr(network.encoder, name, nn.Identity()).requires_grad_(False)
    return network


def get_variable_size_options(encoder: str) -> dict[str, bool]:
    """Return the timm arguments with which a fixed-size transformer takes any input size."""
    if not get_fixed_input_size(encoder):
        return {}
    return {"strict_img_size": False} if encoder.startswith("swin") else {"dynamic_img_size": True}


def validate_encoder_name(name: str) -> None:
    """Raise ValueError unless `name` is a timm model, with one of its weight tags if any."""
    # timm would download a name such as "hf-hub:...", and a run directory supplies the name.
    if ":" in name or not timm.is_model(name):
        raise ValueError(f"encoder {name!r} is not in timm.list_models()")
    tags = timm.list_pretrained(f"{name.partition('.')[0]}.*")
    if "." in name and name not in tags:
        raise ValueError(
            f"encoder {name!r} has an unknown weight tag; use one of {', '.join(tags)}"
        )


def apply_mode(network: nn.Module, mode: str | None, reflections: bool) -> nn.Module:
    """Return `network` under `symmetrize`, or unchanged if `mode` is None."""
    if mode is None:
        return network
    return symmetrize(network, mode, reflections=reflections, sample_in_training=True)
