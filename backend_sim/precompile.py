"""Compiles the simulator on the second core, while the first run on a machine exports its model."""

import os
from contextlib import suppress
from functools import cache

from npucc.backend_sim import jit
from npucc.backend_sim.jit import cache as code_cache
from npucc.backend_sim.jit import process
from npucc.backend_sim.jit.native import NativeFunction

_ENGINE = "npucc.backend_sim.timing.loop.run"


@cache
def start() -> None:
    """Start compiling in the background, if the engine is not cached yet.

    A run that needs the code sooner waits for it, and compiles it itself if this has failed.
    """
    is_missing = jit.IS_ENABLED and code_cache.code_folder() and not code_cache.holds(_ENGINE)
    if is_missing and (os.cpu_count() or 1) > 1:
        with suppress(OSError):
            process.run_in_background(__name__)


def main() -> None:
    """Fill the cache by running an empty program, first as the executor does and then timed."""
    from npucc.backend_sim.census import executed_counts
    from npucc.backend_sim.jit import compiler
    from npucc.backend_sim.launch import Launch
    from npucc.backend_sim.timing.engine import Job, simulate
    from npucc.configs.load import load_config
    from npucc.ir import isa
    from npucc.ir.binary import Binary
    from npucc.ir.manifest import Manifest

    NativeFunction.compile_object = staticmethod(compiler.compile_object)
    config = load_config("edge")
    manifest = Manifest(npucc_version="", config=config.to_dict(), dram_bytes=0, scratchpad_bytes=0)
    launch = Launch(Binary(manifest, (isa.Return(),)))
    executed_counts(launch)
    simulate([Job(launch)], config)
