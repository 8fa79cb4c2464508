"""Device, precision and allocator settings that depend on the machine."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import torch

from lit_rotinv.errors import InputError

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8
# Rank, world size and local rank. torchrun comes first, because it can run inside a SLURM job.
_LAUNCHER_VARIABLES = (
    ("RANK", "WORLD_SIZE", "LOCAL_RANK"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
)


def get_launcher_ranks() -> tuple[int, int, int]:
    """Return (rank, world_size, local_rank) under torchrun or srun, and (0, 1, 0) otherwise."""
    for names in _LAUNCHER_VARIABLES:
        if all(name in os.environ for name in names):
            rank, world_size, local_rank = (int(os.environ[name]) for name in names)
            return rank, world_size, local_rank
    return 0, 1, 0


def get_default_device() -> torch.device:
    """Return this process's accelerator (CUDA, MPS, ...) if there is one, or else the CPU."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return torch.device("cpu")
    index = get_launcher_ranks()[2] % torch.accelerator.device_count()
    return torch.device(accelerator.type, index)


def resolve_device(name: str | torch.device | None) -> torch.device:
    """Return the device `name`, or the default one for None and "auto".

    Raises:
        InputError: The device is unknown or unavailable.
    """
    if name is None or name == "auto":
        return get_default_device()
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"device {name!r} is not available: {error}".splitlines()[0]) from error


def select_training_precision(accelerator: object) -> Literal["bf16-mixed", "16-mixed", "32-true"]:
    """Return 16-bit precision if the hardware has it; emulation is slower than float32."""
    if accelerator != "cpu" and torch.cuda.is_available():
        return "bf16-mixed" if torch.cuda.is_bf16_supported(False) else "16-mixed"
    return "bf16-mixed" if torch.cpu._is_avx512_bf16_supported() else "32-true"


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Disable gradients, autocast and TF32, whose rounding depends on the image's orientation."""
    cudnn: Any = torch.backends.cudnn
    backends = (cudnn.conv, torch.backends.cuda.matmul)
    previous = [backend.fp32_precision for backend in backends]
    for backend in backends:
        backend.fp32_precision = "ieee"
    try:
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            yield
    finally:
        for backend, precision in zip(backends, previous, strict=True):
            backend.fp32_precision = precision


def configure_malloc() -> None:
    """Stop glibc from unmapping each large tensor, which causes page faults at the next one."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 128 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 256 << 20)
        # Each thread's own arena would retain that much again.
        libc.mallopt(_M_ARENA_MAX, 1)


def release_free_memory() -> None:
    """Return the free pages inside glibc's heap to the operating system."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def describe_machine(device: torch.device, world_size: int = 1) -> str:
    """Return the hardware description that results cite."""
    if device.type == "cuda":
        return f"{world_size} × {torch.cuda.get_device_name(device)}"
    thread_count = world_size * torch.get_num_threads()
    capability = torch.backends.cpu.get_cpu_capability()
    return f"{thread_count} CPU thread(s), {platform.machine()} {capability}"
