"""A cache for constant tensors that depend on the input size, and so cannot be buffers."""

from collections.abc import Callable, Hashable
from functools import lru_cache

import torch
from torch import Tensor

from lit_rotinv.nn.eager import is_eager_tensor


def get_constant(build: Callable[..., Tensor], *args: Hashable, like: Tensor) -> Tensor:
    """Return `build(*args, like)`, cached by `args` and by the dtype and device of `like`.

    The result is shared between callers and must not be modified in place.
    """
    # Traced sizes can be symbolic, and a traced tensor must not outlive its trace.
    if not is_eager_tensor(like):
        return build(*args, like)
    return _build_constant(build, args, like.dtype, like.device)


@lru_cache(maxsize=128)
def _build_constant(
    build: Callable[..., Tensor],
    args: tuple[Hashable, ...],
    dtype: torch.dtype,
    device: torch.device,
) -> Tensor:
    # Autograd cannot save a tensor that was created in inference mode.
    with torch.inference_mode(False):
        return build(*args, torch.empty(0, dtype=dtype, device=device))
