"""The U-Net of Dhar's section 3.3.2, with its layers passed in."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_rotinv.models.layers import get_conv_factory
from lit_rotinv.nn import (
    BlurPool2d,
    Group,
    GroupBatchNorm2d,
    GroupConv2d,
    GroupPool,
    LiftingConv2d,
    SymmetricMaxPool2d,
)
from lit_rotinv.nn.group import concatenate_fields

LayerFactory = Callable[[int, int], nn.Module]


class TransposedUpsample(nn.ConvTranspose2d):
    """The thesis's upsampling. Its four taps differ, which breaks invariance."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(in_channels, out_channels, 2, stride=2)

    def forward(self, x: Tensor, size: torch.Size) -> Tensor:  # type: ignore[override]
        return super().forward(x)[..., : size[0], : size[1]]


class BilinearUpsample(nn.Module):
    """A 1×1 layer and bilinear upsampling, which is symmetric at any size."""

    def __init__(self, reduce: nn.Module) -> None:
        super().__init__()
        self.reduce = reduce

    def forward(self, x: Tensor, size: torch.Size) -> Tensor:
        return F.interpolate(self.reduce(x), size, mode="bilinear")


@dataclass(frozen=True)
class LayerFactories:
    """Constructors of a U-Net's layers. Widths count fields of `orientation_count` channels.

    Attributes:
        first: Builds the first convolution from (input width, output width).
        conv: Builds the other convolutions.
        up: Builds an upsampling layer, which is called with a tensor and an output size.
        norm: Builds a normalization layer from a width.
        pool: Builds a downsampling layer.
        orientation_count: Channels per field.
    """

    first: LayerFactory
    conv: LayerFactory
    up: LayerFactory
    norm: Callable[[int], nn.Module] = nn.BatchNorm2d
    pool: Callable[[], nn.Module] = SymmetricMaxPool2d
    orientation_count: int = 1

    def build_block(
        self, in_channels: int, out_channels: int, is_first: bool = False
    ) -> nn.Sequential:
        """Build two convolutions, each followed by batch norm and ReLU."""
        # Group batch norm returns a view, which autograd would copy to change in place.
        relu = partial(nn.ReLU, inplace=self.orientation_count == 1)
        return nn.Sequential(
            (self.first if is_first else self.conv)(in_channels, out_channels),
            self.norm(out_channels),
            relu(),
            self.conv(out_channels, out_channels),
            self.norm(out_channels),
            relu(),
        )


def make_scalar_layers(conv: str) -> LayerFactories:
    """Return factories for ordinary channels. Only `conv="ring"` gets symmetric upsampling."""
    make_conv = partial(get_conv_factory(conv), kernel_size=3, padding=1, bias=False)
    if conv == "ring":
        return LayerFactories(
            make_conv,
            make_conv,
            lambda in_channels, out_channels: BilinearUpsample(
                nn.Conv2d(in_channels, out_channels, 1, bias=False)
            ),
        )
    return LayerFactories(make_conv, make_conv, TransposedUpsample)


class Encoder(nn.Module):
    """One block at each of `depth` + 1 resolutions. Returns all their outputs, finest first.

    Args:
        in_channels: Number of image channels.
        layers: Layer constructors.
        width: Width at full resolution, doubled at each level.
        depth: Number of downsampling steps.
    """

    def __init__(self, in_channels: int, layers: LayerFactories, width: int, depth: int) -> None:
        super().__init__()
        self.widths = [width * 2**level for level in range(depth + 1)]
        self.levels = nn.ModuleList([layers.build_block(in_channels, width, is_first=True)])
        for channels in self.widths[:-1]:
            self.levels.append(
                nn.Sequential(layers.pool(), layers.build_block(channels, 2 * channels))
            )

    def forward(self, x: Tensor) -> list[Tensor]:
        features = []
        for level in self.levels:
            x = level(x)
            features.append(x)
        return features


class Decoder(nn.Module):
    """Upsample the encoder's outputs to full resolution, with a skip connection at each level.

    Args:
        layers: Layer constructors.
        widths: Widths of the encoder's outputs, finest first.
        dropout: Dropout probability at the bottleneck.
    """

    def __init__(self, layers: LayerFactories, widths: list[int], dropout: float) -> None:
        super().__init__()
        self.orientation_count = layers.orientation_count
        self.dropout = nn.Dropout(dropout)
        self.ups = nn.ModuleList(layers.up(2 * width, width) for width in widths[-2::-1])
        self.blocks = nn.ModuleList(
            layers.build_block(2 * width, width) for width in widths[-2::-1]
        )

    def forward(self, features: list[Tensor]) -> Tensor:
        x: Tensor = self.dropout(features[-1])
        for up, block, skip in zip(self.ups, self.blocks, features[-2::-1], strict=True):
            x = block(concatenate_fields([up(x, skip.shape[2:]), skip], self.orientation_count))
        return x


class UNet(nn.Module):
    """Encoder, decoder and head: (N, in_channels, H, W) → (N, num_classes, H, W)."""

    def __init__(self, encoder: Encoder, decoder: Decoder, head: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder
        self.decoder = decoder
        self.segmentation_head = head

    def forward(self, x: Tensor) -> Tensor:
        return self.segmentation_head(self.decoder(self.encoder(x)))


def ring_unet(
    in_channels: int, num_classes: int, width: int = 16, depth: int = 4, dropout: float = 0.2
) -> UNet:
    """Build an equivariant U-Net whose kernels are all isotropic.

    Args:
        in_channels: Number of image channels.
        num_classes: Number of classes.
        width: Channels at full resolution, doubled at each level.
        depth: Number of downsampling steps.
        dropout: Dropout probability at the bottleneck.
    """
    layers = make_scalar_layers("ring")
    encoder = Encoder(in_channels, layers, width, depth)
    return UNet(encoder, Decoder(layers, encoder.widths, dropout), nn.Conv2d(width, num_classes, 1))


def steerable_unet(
    in_channels: int,
    num_classes: int,
    width: int = 8,
    depth: int = 4,
    dropout: float = 0.2,
    rotations: int = 4,
    reflections: bool = False,
    kernel_size: int = 3,
) -> UNet:
    """Build a U-Net of group convolutions whose head averages over the orientations.

    Args:
        in_channels: Number of image channels.
        num_classes: Number of classes.
        width: Fields at full resolution, doubled at each level.
        depth: Number of downsampling steps.
        dropout: Dropout probability at the bottleneck.
        rotations: Number of rotations in the group.
        reflections: If True, the network is also equivariant to reflections.
        kernel_size: Size of the spatial kernels.
    """
    group = Group(rotations, reflections)
    layers = LayerFactories(
        first=partial(LiftingConv2d, kernel_size=kernel_size, group=group),
        conv=partial(GroupConv2d, kernel_size=kernel_size, group=group),
        up=lambda in_channels, out_channels: BilinearUpsample(
            GroupConv2d(in_channels, out_channels, 1, group)
        ),
        norm=partial(GroupBatchNorm2d, group=group),
        pool=BlurPool2d,
        orientation_count=group.order,
    )
    encoder = Encoder(in_channels, layers, width, depth)
    # With fewer than 16 fields, the head is a bottleneck for the classifier.
    head_fields = max(2 * width, 16)
    head = nn.Sequential(
        GroupConv2d(width, head_fields, 1, group),
        GroupBatchNorm2d(head_fields, group),
        nn.ReLU(),
        GroupPool(group, "mean"),
        nn.Conv2d(head_fields, num_classes, 1),
    )
    return UNet(encoder, Decoder(layers, encoder.widths, dropout), head)
