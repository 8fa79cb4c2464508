"""Models by name."""

import inspect
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from lit_rotinv.errors import InputError
from lit_rotinv.nn import symmetrize

TASKS = ("classification", "segmentation")
# The names under which libraries take the two arguments that the data determine.
IN_CHANNELS_NAMES = ("in_channels", "in_chans")
NUM_CLASSES_NAMES = ("num_classes", "classes")

Builder = Callable[..., nn.Module]


@dataclass(frozen=True)
class ModelSpec:
    """What the framework needs to know about a model.

    Attributes:
        task: `classification` or `segmentation`.
        builder: A user's function, or `module:name` below this package, imported on first use.
        description: One line for `rotinv models`.
        options: The builder's arguments that define this model.
        exact: Whether right angles leave its output unchanged.
        head: The submodule that holds the output layer. By default, the last layer that fits.
        stride: Tile sizes are multiples of this, so that each pooling gets an even size.
        has_fixed_export_size: Whether ONNX can express it only for one image size.
    """

    task: str
    builder: str | Builder
    description: str = ""
    options: dict[str, Any] = field(default_factory=dict)
    exact: bool = False
    head: str = ""
    stride: int = 32
    has_fixed_export_size: bool = False

    @property
    def module_name(self) -> str | None:
        """The module that defines a bundled model, or None for a user's."""
        is_bundled = isinstance(self.builder, str)
        return f"{__package__}.{str(self.builder).partition(':')[0]}" if is_bundled else None

    def get_builder(self) -> Builder:
        """Return the builder. Bundled ones are imported here, because timm and smp are slow to."""
        if isinstance(self.builder, str):
            return pkgutil.resolve_name(f"{__package__}.{self.builder}")
        return self.builder


def _specify_nin(description: str, exact: bool = False, **options: Any) -> ModelSpec:
    return ModelSpec("classification", "nin:NiN", description, options, exact)


def _specify_kumar(description: str, pooling: str) -> ModelSpec:
    return ModelSpec(
        "classification", "kumar:KumarNet", description, {"pooling": pooling},
        head="classifier", has_fixed_export_size=True,
    )  # fmt: skip


def _specify_segmenter(builder: str, description: str, exact: bool, **options: Any) -> ModelSpec:
    return ModelSpec("segmentation", builder, description, options, exact, "segmentation_head")


MODELS = {
    "nin_cnn": _specify_nin("Dhar's baseline Network in Network", conv="plain"),
    "nin_gauss": _specify_nin("Dhar's NiN on Gaussian derivatives", conv="gaussian"),
    "nin_schmid": _specify_nin("Dhar's NiN on Schmid filters", True, conv="schmid", dropout=0.1),
    "nin_mixed": _specify_nin("Dhar's NiN on both bases", conv="mixed"),
    "nin_ring": _specify_nin(
        "NiN on all isotropic filters", True, conv="ring", batch_norm=True, dropout=0.1
    ),
    "pool_max": _specify_kumar("Kumar's baseline with max pooling", "max"),
    "pool_avg": _specify_kumar("Kumar's baseline with average pooling", "average"),
    "pool_mixed": _specify_kumar("Kumar's baseline with mixed pooling", "mixed"),
    "pool_stochastic": _specify_kumar("Kumar's baseline with stochastic pooling", "stochastic"),
    "pool_wavelet": _specify_kumar("Kumar's baseline with wavelet pooling", "wavelet"),
    "sift_cnn": _specify_kumar("Kumar's SIFT-CNN", "sift"),
    "sift_hybrid": _specify_kumar("Kumar's max-pooling and SIFT branches", "hybrid"),
    "sift_invariant": ModelSpec(
        "classification", "kumar:InvariantSIFTNet", "Isotropic layers and a rotating SIFT grid",
        exact=True, head="classifier", has_fixed_export_size=True,
    ),
    "steerable": ModelSpec(
        "classification", "steerable:SteerableNet", "Group convolutions, for centered objects",
        exact=True,
    ),
    "resnet_invariant": ModelSpec(
        "classification", "pretrained:build_timm_classifier", "Any pretrained timm classifier",
        exact=True, has_fixed_export_size=True,
    ),
    "unet": _specify_segmenter("unet.smp:ThesisUNet", "Dhar's baseline U-Net", False, conv="plain"),
    "unet_schmid": _specify_segmenter(
        "unet.smp:ThesisUNet", "Dhar's U-Net with a Schmid encoder", False, conv="schmid"
    ),
    "unet_ring": _specify_segmenter("unet.network:ring_unet", "A U-Net of isotropic filters", True),
    "unet_steerable": _specify_segmenter(
        "unet.network:steerable_unet", "A U-Net of group convolutions", True
    ),
    "unet_pretrained": _specify_segmenter(
        "pretrained:build_smp_unet", "smp's U-Net on a pretrained encoder", True
    ),
    "fpn_fast": _specify_segmenter(
        "fpn:build_fpn", "A small pretrained encoder and a light decoder", True
    ),
    "fpn_accurate": _specify_segmenter(
        "fpn:build_fpn", "A strong pretrained encoder and a light decoder", True,
        encoder="convnext_tiny.fb_in22k",
    ),
}  # fmt: skip


def register_model(name: str, builder: Builder, task: str, *, exact: bool = False) -> None:
    """Make a model available to `fit`, `create_model` and `load` in this process.

    Args:
        name: The model's name. A name that you registered before is replaced.
        builder: Called as `builder(in_channels, num_classes, **options)`. It returns a module
            that maps normalized (N, C, H, W) images to logits.
        task: `classification` or `segmentation`.
        exact: If False, the network is wrapped in `symmetrize`, unless its option `symmetrize`
            is False.

    Raises:
        InputError: `task` is unknown, or `name` is that of a bundled model.
    """
    if task not in TASKS:
        raise InputError(f"task must be one of {', '.join(TASKS)}, got {task!r}")
    if name in MODELS and MODELS[name].module_name:
        raise InputError(f"name must not be that of a bundled model, got {name!r}")
    MODELS[name] = ModelSpec(task, builder, "Registered", {"symmetrize": not exact}, exact=True)


def import_model(class_path: str, task: str) -> None:
    """Register the class or function `package.module.name` under that name."""
    try:
        register_model(class_path, pkgutil.resolve_name(class_path), task)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"{class_path} cannot be imported: {error}") from error


def list_models(task: str | None = None) -> list[str]:
    """Return the names of the bundled and registered models, optionally of one `task`."""
    return [name for name, spec in MODELS.items() if task in (None, spec.task)]


def get_model_spec(name: str) -> ModelSpec:
    """Return the spec of the model `name`, or raise `InputError`."""
    if name not in MODELS:
        raise InputError(f"there is no model {name!r}; choose from {', '.join(MODELS)}")
    return MODELS[name]


def resolve_options(name: str, overrides: dict[str, Any]) -> dict[str, Any]:
    """Return every option of a bundled model. Checkpoints store all, so defaults can change."""
    spec = get_model_spec(name)
    options = spec.options | overrides
    if spec.module_name:
        parameters = list(inspect.signature(spec.get_builder()).parameters.values())[2:]
        defaults = {parameter.name: parameter.default for parameter in parameters}
        for option in overrides.keys() - defaults.keys():
            raise InputError(f"{name} has no option {option!r}; it has {', '.join(defaults)}")
        options = defaults | options
    return {key: list(x) if isinstance(x, tuple) else x for key, x in options.items()}


def wrap_network(network: nn.Module, options: dict[str, Any]) -> nn.Module:
    """Return a user's network, made exact unless its option `symmetrize` is False."""
    return symmetrize(network, sample_in_training=True) if options["symmetrize"] else network


def create_model(name: str, in_channels: int, num_classes: int, **options: Any) -> nn.Module:
    """Build a model that maps normalized (N, C, H, W) images to logits.

    Args:
        name: One of `list_models()`.
        in_channels: The number of bands.
        num_classes: The number of logits for each image or pixel.
        **options: Arguments of the model's builder.

    Raises:
        InputError: The name or an option is invalid.

    >>> import torch
    >>> create_model("unet_ring", in_channels=3, num_classes=7)(torch.zeros(2, 3, 33, 40)).shape
    torch.Size([2, 7, 33, 40])
    """
    spec = get_model_spec(name)
    builder = spec.get_builder()
    resolved = resolve_options(name, options)
    try:
        if spec.module_name:
            return builder(in_channels, num_classes, **resolved)
        return wrap_network(_call_builder(builder, in_channels, num_classes, resolved), resolved)
    except (ValueError, TypeError) as error:
        raise InputError(f"{name} cannot be built with {options}: {error}") from error


def _call_builder(
    builder: Builder, in_channels: int, num_classes: int, options: dict[str, Any]
) -> nn.Module:
    arguments = {key: value for key, value in options.items() if key != "symmetrize"}
    parameters = inspect.signature(builder).parameters
    sizes = dict.fromkeys(IN_CHANNELS_NAMES, in_channels) | dict.fromkeys(
        NUM_CLASSES_NAMES, num_classes
    )
    keywords = {key: size for key, size in sizes.items() if key in parameters}
    required = [p for p in parameters.values() if p.default is p.empty and p.name not in arguments]
    if len([p for p in required if p.kind <= p.POSITIONAL_OR_KEYWORD]) == 2 > len(keywords):
        return builder(in_channels, num_classes, **arguments)
    if not keywords and any(p.kind == p.VAR_KEYWORD for p in parameters.values()):
        keywords = {"num_classes": num_classes}
    return builder(**keywords | arguments)
