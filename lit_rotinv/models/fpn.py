"""A segmenter on any timm encoder, with a light feature-pyramid decoder or one of smp's."""

import logging

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_rotinv.models.pretrained import (
    apply_mode,
    build_smp_model,
    get_variable_size_options,
    validate_encoder_name,
)

OUTPUT_STRIDE = 4
LEVEL_COUNT = 4
MAX_STRIDE = 32
# timm warns that the classifier's weights are not used by a feature extractor.
logging.getLogger("timm.models._builder").setLevel(logging.ERROR)


class LightFPN(nn.Module):
    """1×1 convolutions on four feature levels, added top-down, and one 3×3 convolution.

    The logits are computed at a stride of 4 and upsampled bilinearly.
    """

    def __init__(
        self, in_channels: int, num_classes: int, encoder: str, pretrained: bool, width: int
    ) -> None:
        super().__init__()
        validate_encoder_name(encoder)
        options = {"in_chans": in_channels, **get_variable_size_options(encoder)}
        with torch.device("meta"):
            strides = timm.create_model(
                encoder, features_only=True, **options
            ).feature_info.reduction()
        # A plain transformer has one stride; timm then takes a count of final blocks.
        self.patch_size = strides[0] if len(set(strides)) == 1 else 0
        indices = tuple(index for index, stride in enumerate(strides) if stride >= OUTPUT_STRIDE)
        self.encoder = timm.create_model(
            encoder, pretrained, features_only=True,
            out_indices=LEVEL_COUNT if self.patch_size else indices, **options,
        )  # fmt: skip
        self.is_channels_last = getattr(self.encoder, "output_fmt", None) == "NHWC"
        channels = self.encoder.feature_info.channels()
        expansion = getattr(self.encoder, "blocks", [[None]])[-1]
        if isinstance(expansion, nn.Sequential) and type(expansion[0]).__name__ == "ConvBnAct":
            # MobileNet's last layer only widens the features for its classifier.
            channels[-1] = expansion.get_parameter("0.conv.weight").shape[1]
            self.encoder.blocks[-1] = nn.Identity()
        self.laterals = nn.ModuleList(nn.Conv2d(count, width, 1) for count in channels)
        self.segmentation_head = nn.Sequential(
            nn.Conv2d(width, width, 3, padding=1, bias=False),
            nn.BatchNorm2d(width),
            nn.ReLU(inplace=True),
            nn.Conv2d(width, num_classes, 1),
        )

    def forward(self, images: Tensor) -> Tensor:
        return F.interpolate(self.compute_coarse_logits(images), images.shape[2:], mode="bilinear")

    def compute_coarse_logits(self, images: Tensor) -> Tensor:
        """Return the logits before upsampling, at which the engine averages the rotations."""
        size = images.shape[2:]
        if self.patch_size:
            # One token for each 8×8 pixels: the pretrained patch size is too coarse for a map.
            images = F.interpolate(
                images, [-(-s // 8) * self.patch_size for s in size], mode="bilinear"
            )
        elif not torch.compiler.is_exporting() and min(size) < MAX_STRIDE:
            images = F.interpolate(images, [max(s, MAX_STRIDE) for s in size], mode="bilinear")
        merged: Tensor | None = None
        for lateral, features in list(zip(self.laterals, self.encoder(images), strict=True))[::-1]:
            level = lateral(features.movedim(-1, 1) if self.is_channels_last else features)
            merged = level if merged is None else level + F.interpolate(merged, level.shape[2:])
        assert merged is not None
        if self.patch_size:
            merged = F.interpolate(merged, scale_factor=2, mode="bilinear")
        logits = self.segmentation_head(merged)
        return logits.to(torch.promote_types(logits.dtype, torch.float32))


class PadToStride(nn.Module):
    """Pads the input of an smp model to a multiple of 32, and crops its output."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> Tensor:
        height, width = images.shape[2:]
        padded = F.pad(images, (0, -width % MAX_STRIDE, 0, -height % MAX_STRIDE), "replicate")
        return self.network(padded)[..., :height, :width]


def build_fpn(
    in_channels: int,
    num_classes: int,
    encoder: str = "mobilenetv3_large_100.ra_in1k",
    decoder: str = "light",
    width: int = 64,
    pretrained: bool = True,
    mode: str | None = "average",
    reflections: bool = False,
) -> nn.Module:
    """Build a segmenter that maps (N, in_channels, H, W) to (N, num_classes, H, W) logits.

    Args:
        in_channels: The number of bands. timm adapts the pretrained first layer to it.
        num_classes: The number of logits for each pixel.
        encoder: Any timm model with feature maps, vision transformers included.
        decoder: `light`, or an smp architecture such as `unet`, `fpn` or `deeplabv3plus`.
        width: The number of channels in the light decoder.
        pretrained: Whether to download the encoder's weights.
        mode: The mode of `symmetrize`, or None for the standard network.
        reflections: Whether it is also equivariant to reflections.

    Raises:
        ValueError: The encoder or the decoder is unknown, or they do not fit each other.
    """
    network: nn.Module
    if decoder == "light":
        try:
            network = LightFPN(in_channels, num_classes, encoder, pretrained, width)
        except RuntimeError as error:
            raise ValueError(f"encoder {encoder!r} gives no feature maps: {error}") from error
    else:
        network = PadToStride(
            build_smp_model(decoder, in_channels, num_classes, encoder, pretrained)
        )
    return apply_mode(network, mode, reflections)
