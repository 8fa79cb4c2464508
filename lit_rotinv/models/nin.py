"""Network in Network (Lin et al.), as Dhar varies it."""

from torch import nn

from lit_rotinv.models.layers import get_conv_factory
from lit_rotinv.nn import SymmetricMaxPool2d


class NiN(nn.Sequential):
    """Three blocks of one spatial and two 1×1 convolutions, then global average pooling.

    Maps (N, in_channels, H, W) to (N, num_classes). The pools are 2×2, because Lin's 3×3 windows
    with stride 2 are off center on 28 pixels and would break invariance.

    Args:
        in_channels: Number of image channels.
        num_classes: Number of classes.
        conv: Spatial convolution type; see `get_conv_factory`.
        width: Factor on Lin's channel counts.
        batch_norm: If True, batch norm follows each hidden convolution.
        dropout: Dropout probability after each pool.
        sigma_set: Row of Dhar's Table 1, for Schmid filters.
        learn_sigma: If True, σ of the basis is a parameter.
    """

    def __init__(
        self,
        in_channels: int,
        num_classes: int,
        conv: str = "plain",
        width: float = 1 / 3,
        batch_norm: bool = False,
        dropout: float = 0.2,
        sigma_set: int = 4,
        learn_sigma: bool = False,
    ) -> None:
        make_spatial_conv = get_conv_factory(conv, sigma_set, learn_sigma)
        blocks = {0: (5, 192, 160, 96), 1: (5, 192, 192, 192), 2: (3, 192, 192)}
        layers: list[nn.Module] = []
        channels = in_channels
        for block_index, (kernel_size, *widths) in blocks.items():
            if block_index:
                layers += [SymmetricMaxPool2d(), nn.Dropout(dropout)]
            for index, full_width in enumerate(widths):
                out_channels = max(2, round(full_width * width))
                make_conv, size = (nn.Conv2d, 1) if index else (make_spatial_conv, kernel_size)
                layers.append(
                    make_conv(channels, out_channels, size, padding=size // 2, bias=not batch_norm)
                )
                layers += [nn.BatchNorm2d(out_channels)] if batch_norm else []
                layers.append(nn.ReLU(inplace=True))
                channels = out_channels
        layers += [nn.Conv2d(channels, num_classes, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
        super().__init__(*layers)
        if not batch_norm:
            # Without normalization, activations vanish over nine layers under the default init.
            for layer in self:
                if isinstance(layer, nn.Conv2d) and layer.bias is not None:
                    nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
                    nn.init.zeros_(layer.bias)
