"""A classifier of group convolutions, which keep orientation until the last layers."""

from torch import nn

from lit_rotinv.nn import (
    BlurPool2d,
    DiscMask,
    Group,
    GroupBatchNorm2d,
    GroupConv2d,
    GroupPool,
    GroupReadout,
    LiftingConv2d,
)


class SteerableNet(nn.Sequential):
    """A classifier of group convolutions: (N, in_channels, H, W) → (N, num_classes).

    Args:
        in_channels: Number of image channels.
        num_classes: Number of classes.
        fields: Output fields of each convolution.
        kernels: Kernel size of each convolution.
        pool_after: Indices of the convolutions that are followed by `BlurPool2d`.
        readout: Fields of the `GroupReadout`, which suits centered objects. 0 selects global
            average pooling, which suits textures.
        rotations: Number of rotations in the group.
        reflections: If True, the network is also invariant to reflections. Leave it False where
            a reflection changes the class, as from 2 to 5.
        taper: Taper of the `DiscMask` on every feature map.
        dropout: Dropout probability after the readout. Half of it applies before.

    Raises:
        ValueError: If `fields` and `kernels` differ in length.
    """

    def __init__(
        self,
        in_channels: int,
        num_classes: int,
        fields: tuple[int, ...] = (8, 12, 12),
        kernels: tuple[int, ...] = (7, 5, 5),
        pool_after: tuple[int, ...] = (0,),
        readout: int = 96,
        rotations: int = 12,
        reflections: bool = False,
        taper: float = 0.33,
        dropout: float = 0.3,
    ) -> None:
        if len(fields) != len(kernels):
            raise ValueError(
                f"kernels must have len(fields) = {len(fields)} entries, got {kernels}"
            )
        group = Group(rotations, reflections)

        def add_norm_and_activation(layer: nn.Module, field_count: int) -> list[nn.Module]:
            # ReLU is not smooth and aliases on a coarse grid, which costs accuracy at 45°.
            return [layer, GroupBatchNorm2d(field_count, group), nn.SiLU()]

        def make_dropout(probability: float) -> list[nn.Module]:
            return [nn.Dropout(probability)] if probability else []

        layers: list[nn.Module] = [DiscMask(taper)]
        in_fields = in_channels
        for index, (out_fields, kernel_size) in enumerate(zip(fields, kernels, strict=True)):
            conv = (GroupConv2d if index else LiftingConv2d)(
                in_fields, out_fields, kernel_size, group
            )
            layers += add_norm_and_activation(conv, out_fields) + (
                [BlurPool2d()] if index in pool_after else []
            )
            layers += [DiscMask(taper)] if taper else []
            in_fields = out_fields
        if readout:
            layers += make_dropout(dropout / 2) + add_norm_and_activation(
                GroupReadout(in_fields, readout, group), readout
            )
            layers += make_dropout(dropout)
            layers += add_norm_and_activation(GroupConv2d(readout, readout, 1, group), readout)
        else:
            layers += ([] if taper else [DiscMask()]) + [nn.AdaptiveAvgPool2d(1)]
        super().__init__(
            *layers, GroupPool(group), nn.Flatten(), nn.Linear(readout or in_fields, num_classes)
        )
