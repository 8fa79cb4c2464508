"""Converting networks to ONNX, and running them in ONNX Runtime."""

import logging
import warnings
from collections.abc import Callable, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from torch import Tensor, nn

from lit_rotinv.datasets.cache import CACHE_DIRECTORY
from lit_rotinv.errors import InputError
from lit_rotinv.io.atomic import atomic_path
from lit_rotinv.io.digests import compute_digest
from lit_rotinv.models.checkpoint import NormalizedModel

log = logging.getLogger(__name__)
VERSION = 3
TOLERANCE = 1e-3
MAX_CACHED_GRAPHS = 8


def create_session(path: Path, thread_count: int = 0) -> Callable[[Tensor], Tensor]:
    """Return the graph at `path` as a function. `thread_count` 0 uses every core."""
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    options.log_severity_level = 3
    try:
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's errors have no common base class.
        raise InputError(f"ONNX Runtime cannot load the exported model: {error}") from error

    def run_session(images: Tensor) -> Tensor:
        return torch.from_numpy(session.run(None, {"images": images.contiguous().numpy()})[0])

    return run_session


def write_onnx(
    module: nn.Module,
    path: Path,
    examples: list[Tensor],
    is_size_fixed: bool,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Trace `module` on the first example, and check the graph on all the others.

    Raises:
        InputError: The module cannot be exported, or ONNX Runtime gives other logits.
    """
    # The exporter logs and warns about its internals; the comparison below decides.
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), torch.inference_mode(False):
            program: Any = torch.onnx.export(
                module, (examples[0].clone(),), dynamic_shapes=(_get_dynamic_axes(is_size_fixed),),
                input_names=["images"], output_names=["logits"], verbose=False,
            )  # fmt: skip
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise InputError(f"the model cannot be exported to ONNX: {cause}") from error
    program.model.metadata_props.update(metadata or {})
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, with local paths.
    program.save(path, external_data=False)
    check_graph(module, create_session(path), examples[1:])


def check_graph(
    module: nn.Module, session: Callable[[Tensor], Tensor], examples: list[Tensor]
) -> None:
    """Raise `InputError` unless `session` gives the logits of `module` on all `examples`."""
    for images in examples:
        with torch.no_grad():
            expected = module(images)
        try:
            actual = session(images)
        except Exception as error:
            raise InputError(f"ONNX Runtime cannot run the exported model: {error}") from error
        difference = float((actual - expected).abs().max() / expected.abs().max())
        if not difference < TOLERANCE:
            raise InputError(
                f"ONNX Runtime differs from the model by {difference:.2g} at {tuple(images.shape)}"
            )


def trace_onnx(module: nn.Module, path: Path, example: Tensor, is_size_fixed: bool) -> None:
    """Write a graph with the TorchScript exporter, which takes 1 s where `write_onnx` takes 10.

    It records a branch on the input size as a constant, so the caller must check other sizes.
    """
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            torch.onnx.export(
                module, (example,), path, dynamo=False, input_names=["images"],
                dynamic_axes={"images": _get_dynamic_axes(is_size_fixed)},
            )  # fmt: skip
    except RuntimeError as error:
        raise InputError(f"the model cannot be traced: {error}".partition("\n")[0]) from error


def _get_dynamic_axes(is_size_fixed: bool) -> dict[int, str]:
    return {0: "batch"} if is_size_fixed else {0: "batch", 2: "height", 3: "width"}


def make_examples(model: NormalizedModel, is_size_fixed: bool, sizes: list[Any]) -> list[Tensor]:
    """Return seeded standard normal batches: one to trace, and one for each of `sizes` to check."""
    stride = model.spec.stride
    size = model.data.image_size or model.data.crop_size
    shapes = [(2, 3 * stride, 5 * stride), (1, size, size), *((3, *other) for other in sizes)]
    if is_size_fixed:
        shapes = [(count, size, size) for count in (2, 1, 3)]
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(n, len(model.mean), *rest, generator=generator) for n, *rest in shapes]


def compute_model_digest(model: NormalizedModel) -> str:
    """Return a digest of a model's architecture and weights."""
    weights = (
        value.cpu().contiguous().reshape(-1).numpy().data for value in model.state_dict().values()
    )
    return compute_digest(model.name, repr(model.options), str(model.data.image_size), *weights)


def load_session(model: NormalizedModel, core: nn.Module) -> Callable[[Tensor], Tensor] | None:
    """Return a single-threaded session of `core`, a part of `model`, if it can be exported.

    Graphs are kept in the user's cache, and never in the run directory, which may be a stranger's.
    """
    directory = CACHE_DIRECTORY / "onnx"
    key = compute_digest(str(VERSION), version("onnxruntime"), compute_model_digest(model))
    path = directory / f"{key}.onnx"
    is_size_fixed = bool(model.data.image_size)
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with FileLock(directory / "lock"):
            if path.exists():
                session = create_session(path, thread_count=1)
            else:
                example, *others = make_examples(model, is_size_fixed, [(32, 64), (160, 128)])
                with atomic_path(path) as temporary_path:
                    trace_onnx(core, temporary_path, example, is_size_fixed)
                    session = create_session(temporary_path, thread_count=1)
                    check_graph(core, session, others)
            path.touch()
            graphs = sorted(directory.glob("*.onnx"), key=lambda graph: graph.stat().st_mtime)
            for graph in graphs[:-MAX_CACHED_GRAPHS]:
                graph.unlink()
            return session
    except (InputError, OSError) as error:
        log.info("Predicting with torch, because %s", error)
        return None
