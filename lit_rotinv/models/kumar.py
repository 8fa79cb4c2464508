"""The two networks of Kumar et al., with pooling, the SIFT descriptor, or both."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from lit_rotinv.models.layers import ConvFactory, get_conv_factory
from lit_rotinv.nn import MixedPool2d, SIFTPool2d, StochasticPool2d, WaveletPool2d
from lit_rotinv.nn.sift import DESCRIPTOR_SIZE

PoolFactory = Callable[[], nn.Module]
POOLS: dict[str, PoolFactory] = {
    "max": partial(nn.MaxPool2d, 2),
    "average": partial(nn.AvgPool2d, 2),
    "mixed": MixedPool2d,
    "stochastic": StochasticPool2d,
    "wavelet": WaveletPool2d,
}


class KumarNet(nn.Module):
    """The paper's classifiers: (N, in_channels, H, W) → (N, num_classes), for H, W >= 24.

    Args:
        in_channels: Number of image channels.
        num_classes: Number of classes.
        pooling: A key of `POOLS`, "sift", or "hybrid" for parallel max-pooling and SIFT branches.
        layout: "mnist" or "fashion", the paper's two architectures.
        orientation: See `SIFTPool2d`.
        conv: Spatial convolution type; see `get_conv_factory`.
        patch_size: If set, feature maps are resized to this size before the descriptor.

    Raises:
        ValueError: If `pooling`, `layout`, `orientation` or `conv` is unknown.
    """

    def __init__(
        self,
        in_channels: int,
        num_classes: int,
        pooling: str = "max",
        layout: str = "mnist",
        orientation: str = "paper",
        conv: str = "plain",
        patch_size: int | None = None,
    ) -> None:
        super().__init__()
        if pooling not in (*POOLS, "sift", "hybrid"):
            raise ValueError(f"pooling must be sift, hybrid, {', '.join(POOLS)}; got {pooling!r}")
        if layout not in ("mnist", "fashion"):
            raise ValueError(f"layout must be mnist or fashion, got {layout!r}")
        make_conv = get_conv_factory(conv)
        pools = ["max", "sift"] if pooling == "hybrid" else [pooling]
        resize = [nn.Upsample(patch_size, mode="bilinear")] if patch_size else []
        sift = nn.Sequential(*resize, SIFTPool2d(orientation))
        if layout == "mnist":
            self.trunk = nn.Sequential()
            branches = [
                _build_mnist_branch(in_channels, make_conv, POOLS.get(name), sift) for name in pools
            ]
            self.classifier = nn.Sequential(nn.Linear(500 * len(pools), num_classes))
        else:
            self.trunk = nn.Sequential(
                make_conv(in_channels, 32, 3), nn.ReLU(True), make_conv(32, 64, 3), nn.ReLU(True)
            )
            branches = [
                sift if name == "sift" else _build_pooled_features(POOLS[name], 12)
                for name in pools
            ]
            feature_count = sum(
                64 * (DESCRIPTOR_SIZE if name == "sift" else 12 * 12) for name in pools
            )
            hidden = 128 * len(pools)
            self.classifier = nn.Sequential(
                nn.Linear(feature_count, hidden),
                nn.ReLU(True),
                nn.Dropout(0.5),
                nn.Linear(hidden, num_classes),
            )
        self.branches = nn.ModuleList(branches)

    def forward(self, x: Tensor) -> Tensor:
        x = self.trunk(x)
        return self.classifier(torch.cat([branch(x) for branch in self.branches], 1))


class _FlattenGrid(nn.Module):
    """Average-pool feature maps to their size for 28×28 images, then flatten."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def forward(self, x: Tensor) -> Tensor:
        has_size = x.shape[2] == x.shape[3] == self.size
        return (x if has_size else nn.functional.adaptive_avg_pool2d(x, self.size)).flatten(1)


def _build_pooled_features(pool: PoolFactory, size: int) -> nn.Sequential:
    return nn.Sequential(pool(), _FlattenGrid(size))


def _build_mnist_branch(
    channels: int, conv: ConvFactory, pool: PoolFactory | None, sift: nn.Module
) -> nn.Sequential:
    # The 4×4×500 convolution covers its whole input, so it is a linear layer. The descriptor's
    # 4×4 cells replace the pooled 4×4 map.
    return nn.Sequential(
        conv(channels, 20, 5, bias=False),
        nn.BatchNorm2d(20),
        pool() if pool else nn.Identity(),
        conv(20, 50, 5, bias=False),
        nn.BatchNorm2d(50),
        _build_pooled_features(pool, 4) if pool else sift,
        nn.Linear(50 * (4 * 4 if pool else DESCRIPTOR_SIZE), 500, bias=False),
        nn.BatchNorm1d(500),
        nn.ReLU(True),
    )


class InvariantSIFTNet(nn.Module):
    """Isotropic convolutions, then SIFT in "frame" mode: (N, C, H, W) → (N, num_classes).

    Args:
        in_channels: Number of image channels.
        num_classes: Number of classes.
        widths: Output channels of each 5×5 ring convolution.
        hidden: Width of the first hidden linear layer. The second has half of it.
    """

    def __init__(
        self,
        in_channels: int,
        num_classes: int,
        widths: tuple[int, ...] = (16, 16, 8),
        hidden: int = 512,
    ) -> None:
        super().__init__()
        self.trunk = nn.Sequential()
        for input_width, output_width in zip((in_channels, *widths), widths, strict=False):
            if len(self.trunk):
                self.trunk.append(nn.ReLU(True))
            self.trunk.append(
                get_conv_factory("ring")(input_width, output_width, 5, padding=2, bias=False)
            )
            self.trunk.append(nn.BatchNorm2d(output_width))
        self.descriptor = SIFTPool2d("frame")
        self.classifier = nn.Sequential(
            nn.Linear(widths[-1] * DESCRIPTOR_SIZE, hidden, bias=False),
            nn.BatchNorm1d(hidden),
            nn.ReLU(True),
            nn.Linear(hidden, hidden // 2, bias=False),
            nn.BatchNorm1d(hidden // 2),
            nn.ReLU(True),
            nn.Linear(hidden // 2, num_classes),
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(self.descriptor(self.trunk(x)))
