"""The thesis's U-Nets as segmentation-models-pytorch models.

Importing this module registers the encoders `rotinv_plain`, `rotinv_schmid` and `rotinv_ring`,
as in `smp.FPN("rotinv_ring", encoder_weights=None)`.
"""

from typing import Any

import segmentation_models_pytorch as smp
from segmentation_models_pytorch.encoders._base import EncoderMixin
from torch import nn

from lit_rotinv.models.unet.network import Decoder, Encoder, make_scalar_layers
from lit_rotinv.nn import BasisConv2d


class SmpEncoder(Encoder, EncoderMixin):
    """`Encoder` with smp's encoder interface.

    Args:
        conv: Spatial convolution type; see `get_conv_factory`.
        width: Channels at full resolution, doubled at each level.
        depth: Number of downsampling steps.
    """

    def __init__(self, conv: str, width: int = 16, depth: int = 5, **_: Any) -> None:
        self._layers = make_scalar_layers(conv)
        super().__init__(3, self._layers, width, depth)
        self._depth = depth
        self._in_channels = 3
        self._output_stride = 2**depth
        self._out_channels = self.widths

    def set_in_channels(self, in_channels: int, pretrained: bool = True) -> None:
        self._in_channels = in_channels
        self.levels[0] = self._layers.build_block(in_channels, self.widths[0], is_first=True)

    def make_dilated(self, output_stride: int) -> None:
        """Replace the pools beyond `output_stride` by dilation, as DeepLab and PAN require."""
        self._output_stride = output_stride
        for depth, level in enumerate(self.levels):
            dilation = 2**depth // output_stride
            if dilation > 1 and isinstance(level, nn.Sequential):
                level[0] = nn.Identity()
                for layer in level.modules():
                    if isinstance(layer, nn.Conv2d | BasisConv2d):
                        layer.dilation = layer.padding = (dilation, dilation)


for _conv in ("plain", "schmid", "ring"):
    smp.encoders.encoders[f"rotinv_{_conv}"] = {
        "encoder": SmpEncoder,
        "pretrained_settings": {},
        "params": {"conv": _conv},
    }


class ThesisUNet(smp.base.SegmentationModel):
    """An encoder of `conv` layers with the thesis's standard decoder, which is not equivariant.

    Maps (N, in_channels, H, W) to (N, num_classes, H, W). smp's U-Net decoder is not used: it has
    no transposed convolutions and no full-resolution skip connection.

    Args:
        in_channels: Number of image channels.
        num_classes: Number of classes.
        conv: Convolution type of the encoder; see `get_conv_factory`.
        width: Channels at full resolution, doubled at each level.
        depth: Number of downsampling steps.
        dropout: Dropout probability at the bottleneck.
    """

    requires_divisible_input_shape = False

    def __init__(
        self,
        in_channels: int,
        num_classes: int,
        conv: str = "plain",
        width: int = 16,
        depth: int = 4,
        dropout: float = 0.2,
    ) -> None:
        super().__init__()
        self.encoder = SmpEncoder(conv, width, depth)
        self.encoder.set_in_channels(in_channels)
        self.decoder = Decoder(make_scalar_layers("plain"), self.encoder.widths, dropout)
        self.segmentation_head = smp.base.SegmentationHead(width, num_classes, kernel_size=1)
        self.classification_head = None
