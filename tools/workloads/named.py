"""From MODEL, as a user types it, to a workload."""

from npucc.configs.schema import Config
from npucc.errors import Error
from npucc.garbage import without_garbage_collection
from npucc.tools.run.options import Formats, Options
from npucc.tools.run.workload import Workload
from npucc.tools.workloads.cache import cached
from npucc.tools.workloads.catalogue import BUILT_INS, DEFAULT_OPTIONS, LANGUAGE_MODELS
from npucc.tools.workloads.formats import rules_of, with_formats
from npucc.tools.workloads.ir_text.capture import capture_text, is_ir_file
from npucc.tools.workloads.layout import with_layout
from npucc.tools.workloads.paging import Paging
from npucc.tools.workloads.spec import ModelKind, kind_of_model


def capture_named(
    spec: str, options: Options, chip: Config | None = None, paging: Paging | None = None
) -> Workload:
    """Make the workload that MODEL names. A language model that `chip` cannot hold is refused.

    With `paging`, it is the step that serves many sequences at once.
    """
    with without_garbage_collection():
        return with_formats(with_layout(capture_whole(spec, options, chip, paging)))


@without_garbage_collection()
def capture_whole(
    spec: str, options: Options, chip: Config | None = None, paging: Paging | None = None
) -> Workload:
    """Make the workload as it is before it gets its layout and its formats."""
    if paging and (options.parallel or options.micro_batches):
        raise Error("Serving takes no layout. Use --chips and --data-parallel-size.")
    if paging and spec not in LANGUAGE_MODELS and kind_of_model(spec) is not ModelKind.HUB:
        raise Error(
            f"{spec} cannot be served. Name a causal language model: hf:ID, or one of "
            f"{', '.join(LANGUAGE_MODELS)}."
        )
    if is_ir_file(spec):
        return capture_text(spec, options)

    def capture() -> Workload:
        from npucc.tools.workloads.capture import build_and_capture  # this imports torch

        return build_and_capture(spec, options, chip, paging)

    def fits(workload: Workload) -> bool:
        """Say whether the chip holds it. If not, only the model itself can say what would help."""
        if options.train or options.parallel:
            return True
        graph = with_formats(workload.tuned(**options.of(Formats))).graph
        held = (*graph.constants, *(port.view.value for port in graph.inputs if port.is_state))
        return not chip or sum(value.size_bytes for value in held) <= chip.dram.capacity_bytes

    rules_of(options)  # a bad file is refused before the long work
    return cached(spec, options, capture, fits, paging)


def default_batch(spec: str, options: Options) -> int | None:
    """Give the batch size that MODEL is built with when none is asked for, if it takes one."""
    if entry := BUILT_INS.get(spec):
        return DEFAULT_OPTIONS["batch"] if "batch" in entry.options else None
    from npucc.tools.workloads.models.resolve import load_model  # this imports torch

    return load_model(spec, seq=options.seq, seed=options.seed, weights=False).options.get("batch")
