"""Mixed precision as accelerators have it, for code that is traced or run on the host.

The host's autocast leaves powers, sums, softmax and the norms in 16 bits, where they overflow or
lose their small terms. PyTorch runs them in fp32 on CUDA and XPU (`AT_FORALL_FP32` and
`AT_FORALL_FP32_SET_OPT_DTYPE` in `ATen/autocast_mode.h`), and mixed-precision recipes count on it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

_KEY = torch.DispatchKey.AutocastCPU
_IN_FP32 = (
    *("acos", "asin", "cosh", "erfinv", "exp", "expm1", "log", "log10", "log2", "log1p"),
    *("reciprocal", "rsqrt", "sinh", "tan", "pow.Tensor_Scalar", "pow.Tensor_Tensor", "pow.Scalar"),
    *("softplus", "layer_norm", "native_layer_norm", "rms_norm", "group_norm", "logsumexp"),
    *("cosine_similarity", "dist", "pdist", "renorm", "frobenius_norm.dim"),
    *("upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d", "upsample_linear1d"),
    *("_upsample_nearest_exact1d", "_upsample_nearest_exact2d", "_upsample_nearest_exact3d"),
    *("upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"),
    *("softmax.int", "log_softmax.int", "cumprod", "cumsum", "sum", "sum.dim_IntList"),
    *("linalg_vector_norm", "linalg_matrix_norm", "norm.Scalar", "norm.ScalarOpt_dim"),
)


@contextmanager
def accelerator_rules() -> Iterator[None]:
    """Make `torch.autocast("cpu")` run in fp32 what an accelerator's autocast does."""
    library = torch.library.Library("aten", "IMPL")
    try:
        for operator in _left_narrow_by_host():
            library.impl(operator, _in_fp32(operator), _KEY.name)
            operator._dispatch_cache.clear()
        yield
    finally:
        library._destroy()
        for operator in _left_narrow_by_host():
            operator._dispatch_cache.clear()


@cache
def _left_narrow_by_host() -> list[Any]:
    names = (name.partition(".") for name in _IN_FP32)
    operators = (
        getattr(getattr(torch.ops.aten, n), overload or "default") for n, _, overload in names
    )
    return [operator for operator in operators if not operator.has_kernel_for_dispatch_key(_KEY)]


def _in_fp32(operator: Any) -> Callable[..., Any]:
    def widened(value: Any) -> Any:
        is_narrow = isinstance(value, torch.Tensor) and value.dtype in (torch.half, torch.bfloat16)
        return value.float() if is_narrow else value

    def kernel(*args: Any, **kwargs: Any) -> Any:
        with torch._C._ExcludeDispatchKeyGuard(torch.DispatchKeySet(_KEY)):
            return operator(*map(widened, args), **kwargs)

    return kernel
