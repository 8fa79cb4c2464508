"""Layers and wrappers. This package depends only on torch."""

from lit_rotinv.nn.bases import Basis
from lit_rotinv.nn.conv import BasisConv2d, GaussianConv2d, MixedConv2d, RingConv2d, SchmidConv2d
from lit_rotinv.nn.convert import fold, project
from lit_rotinv.nn.group import (
    Group,
    GroupBatchNorm2d,
    GroupConv2d,
    GroupPool,
    GroupReadout,
    LiftingConv2d,
)
from lit_rotinv.nn.pooling import MixedPool2d, StochasticPool2d, WaveletPool2d
from lit_rotinv.nn.resample import BlurPool2d, DiscMask, SymmetricMaxPool2d
from lit_rotinv.nn.sift import SIFTPool2d
from lit_rotinv.nn.symmetrize import symmetrize

__all__ = [
    "Basis",
    "BasisConv2d",
    "BlurPool2d",
    "DiscMask",
    "GaussianConv2d",
    "Group",
    "GroupBatchNorm2d",
    "GroupConv2d",
    "GroupPool",
    "GroupReadout",
    "LiftingConv2d",
    "MixedConv2d",
    "MixedPool2d",
    "RingConv2d",
    "SIFTPool2d",
    "SchmidConv2d",
    "StochasticPool2d",
    "SymmetricMaxPool2d",
    "WaveletPool2d",
    "fold",
    "project",
    "symmetrize",
]
