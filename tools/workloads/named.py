"""From MODEL, as a user types it, to a workload."""

from collections.abc import Mapping
from typing import Any

from npucc.configs.schema import Config
from npucc.garbage import without_garbage_collection
from npucc.tools.run.options import Options
from npucc.tools.run.workload import Workload
from npucc.tools.workloads.ir_text.capture import capture_text, is_ir_file


@without_garbage_collection()
def capture_named(spec: str, options: Options, chip: Config | None = None) -> Workload:
    """Make the workload that MODEL names. A language model that `chip` cannot hold is refused."""
    if is_ir_file(spec):
        return capture_text(spec, options)
    from npucc.tools.workloads.capture import build_and_capture  # this imports torch

    return build_and_capture(spec, options, chip)


def settled_options(spec: str, options: Options) -> Mapping[str, Any]:
    """Give the options that MODEL is built with, its own defaults among them."""
    from npucc.tools.workloads.models.resolve import load_model  # this imports torch

    return load_model(spec, seq=options.seq, seed=options.seed, weights=False).options
