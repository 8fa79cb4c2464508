"""Single layers, forward and backward."""

import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor

import torch
from torch import Tensor, nn

from benchmarks.timing import (
    DEVICE,
    Row,
    compare_timings,
    list_native_dtypes,
    make_backward_workload,
)
from lit_rotinv.nn import RingConv2d, SchmidConv2d, SIFTPool2d

# (batch size, in_channels, out_channels, image size, kernel size); * marks an untuned shape.
CONV_SHAPES = {
    (16, 64, 64, 32, 5): "",
    (8, 80, 112, 45, 5): "",
    (32, 96, 192, 14, 5): " *",
    (5, 72, 88, 57, 5): " *",
    (32, 32, 64, 14, 5): " *",
    (16, 128, 128, 32, 3): "",
    (12, 144, 160, 23, 3): " *",
    (3, 384, 320, 27, 3): " *",
    (4, 64, 64, 128, 3): " *",
    (6, 20, 24, 75, 3): " *",
}
MEMORY_FORMATS = {"channels-last": torch.channels_last, "contiguous": torch.contiguous_format}


def benchmark_convolutions() -> Iterator[Row]:
    """Compare ring and Schmid convolution with `nn.Conv2d` in its faster memory format."""
    # A new process has the default allocator settings, like that of a library user.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        for rows in executor.map(_compare_convolution, range(len(CONV_SHAPES))):
            yield from rows


def _compare_convolution(index: int) -> list[Row]:
    shape, mark = list(CONV_SHAPES.items())[index]
    batch_size, in_channels, out_channels, size, kernel_size = shape
    arguments = (in_channels, out_channels, kernel_size, 1, kernel_size // 2)
    conv = (RingConv2d, SchmidConv2d)[index % 2](*arguments, device=DEVICE)
    images = torch.randn(batch_size, in_channels, size, size, device=DEVICE)
    torch.testing.assert_close(conv(images), conv.forward_dense(images), atol=1e-4, rtol=1e-3)
    rows = []
    for dtype_name, dtype in list_native_dtypes().items():
        use_autocast = dtype != torch.float32
        baselines = [
            make_backward_workload(
                nn.Conv2d(*arguments, device=DEVICE).to(memory_format=memory_format),
                images.to(dtype, memory_format=memory_format),
                use_autocast,
            )
            for memory_format in MEMORY_FORMATS.values()
        ]
        for format_name, memory_format in MEMORY_FORMATS.items():
            title = (
                f"{type(conv).__name__} {kernel_size}×{kernel_size}, {in_channels}→{out_channels}, "
                f"{batch_size} of {size}², {dtype_name}, {format_name}{mark}"
            )
            inputs = images.to(dtype, memory_format=memory_format)
            candidate = make_backward_workload(conv, inputs, use_autocast)
            rows.append(compare_timings(title, candidate, *baselines, round_count=15))
    return rows


def benchmark_sift() -> Iterator[Row]:
    """Compare `SIFTPool2d` with kornia's descriptor, plus its orientation in oriented modes."""
    from kornia.feature import PatchDominantGradientOrientation, SIFTDescriptor

    for shape, mark in (((32, 64, 24, 24), ""), ((10, 20, 37, 37), " *")):
        maps = torch.randn(shape, device=DEVICE)
        size = shape[-1]
        describe = SIFTDescriptor(size, rootsift=False).to(DEVICE)
        orient = PatchDominantGradientOrientation(size).to(DEVICE)

        def describe_upright(x: Tensor, describe: torch.nn.Module = describe) -> Tensor:
            return describe(x.flatten(0, 1)[:, None])

        # kornia would also resample each patch by its angle; that is left out in its favour.
        def describe_oriented(x: Tensor, orient: torch.nn.Module = orient) -> Tensor:
            return describe_upright(x) + orient(x.flatten(0, 1)[:, None])[:, None]

        for mode in ("upright", "paper", "frame"):
            yield compare_timings(
                f"SIFTPool2d {mode}, {'×'.join(map(str, shape))}{mark}",
                make_backward_workload(SIFTPool2d(mode), maps),
                make_backward_workload(
                    describe_upright if mode == "upright" else describe_oriented, maps
                ),
            )
