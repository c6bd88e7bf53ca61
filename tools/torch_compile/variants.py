"""Keeps Dynamo from running a function on the host, where no report sees it, after 8 variants.

Its limit is a setting of the whole process, which other backends must find as the user left it.
So it is changed only while Dynamo converts a frame for our backend.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

from torch._dynamo import config
from torch._dynamo.convert_frame import ConvertFrameAssert

_VARIANTS_PER_FUNCTION = 256


def never_fall_back_to_eager(backend: Callable[..., Any]) -> None:
    """Raise the limit on variants for `backend`, and make passing it an error."""
    convert = ConvertFrameAssert.__call__

    @wraps(convert)
    def convert_strictly(converter: Any, *arguments: Any, **keywords: Any) -> Any:
        if _users_backend(converter) is not backend:
            return convert(converter, *arguments, **keywords)
        with config.patch(
            recompile_limit=max(config.recompile_limit, _VARIANTS_PER_FUNCTION),
            fail_on_recompile_limit_hit=not config.suppress_errors,
        ):
            return convert(converter, *arguments, **keywords)

    ConvertFrameAssert.__call__ = convert_strictly  # type: ignore[method-assign, assignment]


def _users_backend(wrapper: Any) -> Any:
    while hasattr(wrapper, "_torchdynamo_orig_backend"):
        wrapper = wrapper._torchdynamo_orig_backend
    return getattr(wrapper, "compiler_fn", wrapper)
