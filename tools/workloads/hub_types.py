"""The types that transformers gives a model's tensors when it loads the model in 16 bits.

They are not all that type. Rotary frequencies, for one, stay in fp32, and so do the layers that a
model's class lists because they overflow. Nothing here imports transformers.
"""

import copy
import re
import warnings
from typing import Any

import torch
from torch import nn

from npucc.compiler.frontend.user_code import named_tensors


def kept_types(module: nn.Module, dtype: torch.dtype) -> dict[int, torch.dtype]:
    """Give the type of each tensor of the transformers models in `module`, by the tensor's id.

    It is the one that `from_pretrained(dtype=dtype)` would give it.
    """
    types: dict[int, torch.dtype] = {}
    for each in module.modules() if dtype is not torch.float32 else ():
        if not hasattr(each, "_get_dtype_plan"):
            continue
        tensors = named_tensors(each)
        if any(id(tensor) not in types for tensor in tensors.values()):
            built = _built_types(each, dtype)
            own = {id(tensors[name]): kind for name, kind in built.items() if name in tensors}
            types = own | listed_types(each, dtype) | types
    return types


def listed_types(model: Any, dtype: torch.dtype) -> dict[int, torch.dtype]:
    """Give the types of the saved tensors that the model's class lists as needing more bits."""
    return {
        id(tensor): kind
        for pattern, kind in model._get_dtype_plan(dtype).items()
        for name, tensor in model.state_dict(keep_vars=True).items()
        if re.search(pattern.replace("*", ".*"), name)
    }


def _built_types(model: Any, dtype: torch.dtype) -> dict[str, torch.dtype]:
    """Build the model's class again in `dtype`, without values, and give its types by name."""
    classes = (kind for kind in type(model).__mro__ if kind.__module__.startswith("transformers."))
    kind: Any = next(classes)
    try:
        with torch.device("meta"):
            twin = kind._from_config(copy.deepcopy(model.config), dtype=dtype)
    except Exception as error:
        warnings.warn(
            f"{kind.__name__} cannot be built from its config alone ({error}), so tensors that "
            "transformers would keep in fp32 may be rounded too. Load it in the type that you "
            "want, and give no dtype.",
            stacklevel=2,
        )
        return {}
    return {name: tensor.dtype for name, tensor in named_tensors(twin).items()}
