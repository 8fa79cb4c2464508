"""Detection of plain eager execution, which caches and preallocated buffers require."""

import torch
from torch import Tensor


def is_eager_tensor(x: Tensor) -> bool:
    """Return False under compilation, tracing, dispatch modes and `torch.func` transforms."""
    return (
        not torch.compiler.is_compiling()
        and not torch._C._is_tracing()
        and not torch._C._are_functorch_transforms_active()
        and torch._C._len_torch_dispatch_stack() == 0
        and type(x) is Tensor
        # The gradients of `autograd.grad(is_grads_batched=True)` have no storage.
        and torch._C._has_storage(x)
    )
