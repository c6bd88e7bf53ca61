"""Pauses Python's collector of reference cycles during work that builds much and frees little."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_MANY_MODULES = 200


@contextmanager
def without_garbage_collection() -> Iterator[None]:
    """Collect nothing meanwhile, as when importing torch, tracing, parsing or compiling."""
    was_enabled, module_count = gc.isenabled(), len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            # A library's objects live for ever. This makes them old without scanning them twice.
            if len(sys.modules) > module_count + _MANY_MODULES and not gc.get_freeze_count():
                gc.freeze()
                gc.unfreeze()
            gc.enable()
