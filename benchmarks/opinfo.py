"""PyTorch's OpInfo database as an outside test suite: `python benchmarks/opinfo.py`.

Samples of each float32 entry are compiled for a cramped chip, verified, checked for hazards,
executed, and compared with eager PyTorch.
An entry passes if all its samples do. Exits with 1 if any is wrong or crashes.
"""

import sys
import traceback
import warnings
from collections import defaultdict

import click
import torch
from torch.utils import _pytree as pytree

import npucc
from npucc.backend_sim.hazards.checker import require_no_hazards
from npucc.backend_sim.launch import Launch
from npucc.compiler import pipeline
from npucc.compiler.frontend.export import explained
from npucc.compiler.frontend.importer import import_graph
from npucc.compiler.frontend.refusals import DEPENDS_ON_VALUES
from npucc.compiler.frontend.tensors import to_array, to_tensor
from npucc.compiler.frontend.tracing import trace
from npucc.configs.load import load_config
from npucc.ir.view import View
from npucc.tools.run.options import Options
from npucc.tools.run.program import Program
from npucc.tools.workloads.capture import capture
from npucc.tools.workloads.request import Model

CHIP = {"cores": 3, "array.rows": 3, "array.cols": 2, "vector.lanes": 3, "scratchpad.size": "2KiB"}
REFUSALS = ("The model uses what the NPU cannot run", "PyTorch cannot export")
VERDICTS = ("passed", "refused", "wrong", "crashed")  # an entry gets its samples' last


class Sample(torch.nn.Module):
    """One call of an operator, as a function of its tensors."""

    def __init__(self, entry, sample):
        super().__init__()
        self._operator = entry.op
        leaves, self._spec = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
        self._leaves = [_TENSOR if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        self.examples = lambda: [_own(leaf) for leaf in leaves if isinstance(leaf, torch.Tensor)]

    def forward(self, *tensors):
        given = iter(tensors)
        leaves = [next(given) if leaf is _TENSOR else leaf for leaf in self._leaves]
        first, args, kwargs = pytree.tree_unflatten(leaves, self._spec)
        return pytree.tree_leaves(self._operator(first, *args, **kwargs))


_TENSOR = ...  # survives copying


def _own(tensor):
    """A copy with the same strides and surroundings, which `as_strided` can see."""
    if tensor.layout is not torch.strided:
        return tensor
    storage = tensor.untyped_storage().clone()
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def run_traced(sample, inputs, config):
    try:
        with explained():
            module = trace(lambda *tensors: sample(*tensors), inputs)
    except npucc.Error as error:
        if not isinstance(error.__cause__, DEPENDS_ON_VALUES):
            raise
        return run_exported(sample, inputs, config)  # only export has sizes that follow the data
    imported = import_graph(module)
    graph, results = imported.graph, imported.results
    program = Program(pipeline.compile_graph(graph, config))
    require_no_hazards(Launch(program.binary))
    outputs = program.execute([to_array(tensor) for tensor in inputs]).outputs
    names = [port.name for port in graph.inputs]
    for port, array in zip(graph.outputs, outputs, strict=True):
        if port.updates:
            inputs[names.index(port.updates)] = to_tensor(array)
    tensors = map(to_tensor, outputs, (port.is_complex for port in graph.outputs))
    return [next(tensors) if isinstance(result, View) else result for result in results]


def run_exported(sample, inputs, config):
    return npucc.compile(sample, tuple(inputs), config).run(*inputs)


def passes_value_check(sample, outputs, config):
    workload = capture(Model(sample, tuple(sample.examples())), "sample", Options())
    program = workload.compile(config)
    check = workload.value_check(program)
    own = program.execute(workload.example_inputs, check.observe).outputs
    return check.judge([*outputs, *own[len(outputs) :]]).passed


def judge(entry, sample, run, config):
    """The verdict, and why."""
    inputs, eager_inputs = sample.examples(), sample.examples()
    try:
        got = run(sample, inputs, config)
    except Exception as error:
        if str(error).startswith(REFUSALS) and isinstance(error, npucc.Error):
            return "refused", " ".join(str(error).split())
        return "crashed", traceback.format_exc(limit=-3)
    want = sample(*eager_inputs)
    if "empty" in entry.name:  # its values are unspecified
        got, want = ([torch.zeros_like(tensor) for tensor in each] for each in (got, want))
    try:
        torch.testing.assert_close(inputs, eager_inputs, equal_nan=True)
    except AssertionError as error:
        return "wrong", f"in the inputs afterwards: {error}"
    try:
        torch.testing.assert_close(got, want, equal_nan=True)
    except (AssertionError, TypeError) as error:
        # Sums in another order round differently: the product's own check allows for that.
        arrays = [to_array(each) for each in got if isinstance(each, torch.Tensor)]
        if len(arrays) < len(got) or not passes_value_check(sample, arrays, config):
            return "wrong", " ".join(str(error).split())
    return "passed", ""


def chosen_samples(entry, count):
    """Evenly spread, up to the last one, which tends to have the rarest options."""
    torch.manual_seed(0)
    samples = list(entry.sample_inputs("cpu", torch.float32))
    last = len(samples) - 1
    numbers = {round(last * (1 - n / max(count - 1, 1))) for n in range(count)} if samples else ()
    return {number: Sample(entry, samples[number]) for number in sorted(numbers)}


@click.command(help=__doc__)
@click.argument("names", nargs=-1)
@click.option("--samples", default=4, type=click.IntRange(1), help="At most this many an entry.")
@click.option("--every", default=1, type=click.IntRange(1), help="Take only every Nth entry.")
@click.option("--export", is_flag=True, help="Go through npucc.compile, which is slower.")
@click.option("--verbose", is_flag=True, help="Say why each entry is refused.")
def main(names, samples, every, export, verbose):
    from torch.testing._internal.common_methods_invocations import op_db

    warnings.simplefilter("ignore")
    pipeline.verifies_every_pass = True
    entries = [entry for entry in op_db if torch.float32 in entry.supported_dtypes("cpu")]
    if unknown := set(names) - {entry.full_name for entry in entries}:
        raise click.UsageError(f"OpInfo has no float32 entry {', '.join(sorted(unknown))}.")
    config, run = load_config("edge", CHIP), run_exported if export else run_traced
    counts, executed = defaultdict(int), 0
    for entry in [entry for entry in entries if not names or entry.full_name in names][::every]:
        chosen = chosen_samples(entry, samples)
        verdicts = {n: judge(entry, sample, run, config) for n, sample in chosen.items()}
        if verdicts:
            number = max(verdicts, key=lambda n: VERDICTS.index(verdicts[n][0]))
            verdict, reason = verdicts[number]
            counts[verdict] += 1
            executed += sum(each == "passed" for each, _ in verdicts.values())
            if verdict in VERDICTS[1 if verbose else 2 :]:
                print(f"{entry.full_name}, sample {number}: {verdict}: {reason}", flush=True)
    tally = ", ".join(f"{counts[verdict]} {verdict}" for verdict in VERDICTS)
    print(f"{sum(counts.values())} entries: {tally}. {executed} samples matched PyTorch.")
    sys.exit(1 if counts["wrong"] or counts["crashed"] else 0)


if __name__ == "__main__":
    main()
