"""The spatial convolutions that an architecture can be built from, by name."""

from collections.abc import Callable
from functools import partial

from torch import nn

from lit_rotinv.nn import GaussianConv2d, MixedConv2d, RingConv2d, SchmidConv2d

ConvFactory = Callable[..., nn.Module]


def get_conv_factory(name: str, sigma_set: int = 4, learn_sigma: bool = False) -> ConvFactory:
    """Return a layer constructor that takes the arguments of `nn.Conv2d`.

    Args:
        name: "plain", "ring", "gaussian", "schmid" or "mixed".
        sigma_set: Row of Dhar's Table 1, for Schmid filters.
        learn_sigma: If True, σ of the Schmid and Gaussian filters is a parameter.

    Raises:
        ValueError: If `name` is unknown.
    """
    factories: dict[str, ConvFactory] = {
        "plain": nn.Conv2d,
        "ring": RingConv2d,
        "gaussian": partial(GaussianConv2d, learn_sigma=learn_sigma),
        "schmid": partial(SchmidConv2d, sigma_set=sigma_set, learn_sigma=learn_sigma),
        "mixed": partial(MixedConv2d, sigma_set=sigma_set, learn_sigma=learn_sigma),
    }
    if name not in factories:
        raise ValueError(f"conv must be one of {', '.join(factories)}, got {name!r}")
    return factories[name]
