"""Interleaved timing of a candidate and a baseline."""

import ctypes
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lit_rotinv.hardware import get_default_device

Row = dict[str, str]
Workload = Callable[[], Any]
DEVICE = get_default_device()


def list_native_dtypes() -> dict[str, torch.dtype]:
    """Return the dtypes to measure, by name. Emulated bfloat16 is slower than float32."""
    if DEVICE.type == "cuda" or torch.cpu._is_avx512_bf16_supported():
        return {"float32": torch.float32, "bf16": torch.bfloat16}
    return {"float32": torch.float32}


def synchronize_device() -> None:
    """Wait for the queued work of a GPU."""
    if DEVICE.type == "cuda":
        torch.accelerator.synchronize()


def measure_seconds(workload: Workload) -> float:
    """Return the wall-clock time of one call."""
    synchronize_device()
    started = time.perf_counter()
    workload()
    synchronize_device()
    return time.perf_counter() - started


def measure_peak_megabytes(workload: Workload) -> str:
    """Return the peak additional memory of one call. On a CPU, this requires Linux."""
    if DEVICE.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        initial = torch.cuda.memory_allocated()
        workload()
        return f"{(torch.cuda.max_memory_allocated() - initial) / 2**20:.0f}"
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    initial = _read_peak_rss()
    workload()
    return f"{(_read_peak_rss() - initial) / 1024:.0f}"


def _read_peak_rss() -> int:
    return int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def make_row(title: str, candidate: list[float], baseline: list[float], memory: str = "") -> Row:
    """Summarize paired timings in seconds by their median ratio and its range."""
    ratios = [
        baseline_time / candidate_time
        for candidate_time, baseline_time in zip(candidate, baseline, strict=True)
    ]
    return {
        "Work": title,
        "Ours ms": f"{1000 * statistics.median(candidate):.1f}",
        "Peer ms": f"{1000 * statistics.median(baseline):.1f}",
        "Ratio": f"{statistics.median(ratios):.2f}",
        "Range": f"{min(ratios):.2f} to {max(ratios):.2f}",
        "Peak MB, ours / peer": memory,
    }


def compare_timings(
    title: str, candidate: Workload, *baselines: Workload, round_count: int = 9
) -> Row:
    """Time `candidate` and the fastest of `baselines` alternately.

    Args:
        title: Label of the row.
        candidate: This project's implementation.
        *baselines: One baseline under each of its possible settings.
        round_count: Number of paired timings on a CPU.
    """
    baseline = baselines[0]
    if len(baselines) > 1:
        baseline = min(
            baselines,
            key=lambda workload: min(measure_seconds(workload) for _ in range(min(round_count, 3))),
        )
    if DEVICE.type == "cuda":
        # A GPU's calls are short, and its first ones load kernels.
        round_count = 31
    # These first calls are also the warm-up.
    memory = f"{measure_peak_megabytes(candidate)} / {measure_peak_megabytes(baseline)}"
    pairs = [
        (measure_seconds(candidate), measure_seconds(baseline))
        for _ in range(round_count + (round_count > 3))
    ][-round_count:]
    return make_row(title, [pair[0] for pair in pairs], [pair[1] for pair in pairs], memory)


def make_backward_workload(
    function: Callable[[Tensor], Tensor], x: Tensor, use_autocast: bool = False
) -> Workload:
    """Return a workload that runs forward and backward, to the input and the parameters."""
    x = x.detach().requires_grad_()
    gradient: list[Tensor] = []

    def workload() -> None:
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=use_autocast):
            output = function(x)
        gradient[:] = gradient or [torch.randn_like(output)]
        output.backward(gradient[0])
        x.grad = None

    return workload
