"""The command line of examples/mpnn/run_training.py.

The flags are spelt as in the benchmark gnn/message_passing of Graphcore's examples.
"""

from collections.abc import Collection, Iterator, Sequence
from math import isfinite
from types import SimpleNamespace
from typing import Any

import click
from click.core import ParameterSource

from npucc.errors import Error
from npucc.tools import cli
from npucc.tools.cli import options as shared
from npucc.tools.cli.reporting import Destinations, report_options
from npucc.tools.run.options import DYNAMIC
from npucc.tools.workloads.graphs.generation import MOLECULE_EDGES, MOLECULE_NODES
from npucc.tools.workloads.graphs.settings import CHOICES, UNUSED, Architecture

DTYPES = {"float16": "fp16", "bfloat16": "bf16", "float32": None}
WAYS = {"auto": "auto", "grouped": "dma", "debug": "dma", "dense": "one-hot"}


class _Number(click.FloatRange):
    """A finite one, or else `word`."""

    def __init__(self, most: float | None = None, word: str | None = None) -> None:
        super().__init__(0, most, max_open=True)
        self._word = word

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if value != self._word and not isfinite(value := super().convert(value, param, ctx)):
            self.fail(f"{value} is not a finite number.", param, ctx)
        return value


def _choice(*words: str) -> click.Choice:
    return click.Choice(words, case_sensitive=False)


_COUNT, _RATE, _SHARE = click.IntRange(1, 2**24), _Number(), _Number(1)
_SHAPE = Architecture()

# Each flag's type, default and help.
_FLAGS: dict[str, tuple[Any, Any, str]] = {
    "model": (_choice(*CHOICES["model"]), _SHAPE.model, ""),
    "dtype": (_choice(*DTYPES), "float16", "16 bits are mixed precision, with float32 weights."),
    "n_latent": (_COUNT, _SHAPE.n_latent, "Channels of a node, an edge and a graph."),
    "n_hidden": (_COUNT, _SHAPE.n_hidden, "Channels inside an MLP."),
    "n_mlp_layers": (_COUNT, _SHAPE.n_mlp_layers, "Linear layers of an MLP."),
    "n_embedding_channels": (_COUNT, _SHAPE.n_embedding_channels, ""),
    "n_graph_layers": (_COUNT, _SHAPE.n_graph_layers, "Rounds of message passing."),
    "use_edges": (bool, _SHAPE.use_edges, "Whether GIN's messages have the edges' features."),
    "mlp_norm": (_choice(*CHOICES["mlp_norm"]), _SHAPE.mlp_norm, "Where an MLP's layer norm is."),
    "rn_multiplier": (_choice(*CHOICES["rn_multiplier"]), "none", "A learned factor on updates."),
    "decoder_mode": (_choice(*CHOICES["decoder_mode"]), _SHAPE.decoder_mode, "What it reads."),
    "nodes_dropout": (_SHARE, 0.0, ""),
    "edges_dropout": (_SHARE, 0.0, ""),
    "globals_dropout": (_SHARE, 0.0, ""),
    "gather_scatter": (_choice(*WAYS), "auto", "grouped and debug are DMA, dense is one-hot."),
    "one_hot_embedding": (bool, None, "The same choice for look-ups.  [default: the quicker]"),
    "dataset": (str, None, "A .npz file of your graphs."),
    "dataset_name": (_choice("ogbg-molhiv"), None, ""),
    "generated_data": (bool, False, "Use random graphs with random labels."),
    "generated_data_n_nodes": (click.IntRange(1, 4096), MOLECULE_NODES, ""),
    "generated_data_n_edges": (click.IntRange(0, 2**20), MOLECULE_EDGES, ""),
    "generated_batches_per_epoch": (click.IntRange(1), 2048, "Of all replicas together."),
    "n_nodes_per_pack": (_COUNT, 248, ""),
    "n_edges_per_pack": (_COUNT, 512, ""),
    "n_graphs_per_pack": (_COUNT, 16, ""),
    "micro_batch_size": (_COUNT, 8, "Packs in one pass of one replica."),
    "global_batch_size": (_COUNT, None, "Packs for each update.  [default: one pass of each]"),
    "replicas": (_COUNT, 1, "Chips that train side by side."),
    "topology": (str, None, "How they are joined: a name or a file.  [default: a ring]"),
    "epochs": (_COUNT, 100, ""),
    "executed_steps_per_epoch": (
        click.IntRange(1),
        None,
        "The other steps are only timed.  [default: 1 of generated data, all of a dataset]",
    ),
    "opt": (_choice("adam", "sgd"), "adam", ""),
    "lr": (_RATE, 2e-5, ""),
    "cosine_lr": (bool, False, "Lower the rate with each epoch."),
    "min_lr": (_RATE, 0.0, "But not below this."),
    "loss_scaling": (_Number(word=DYNAMIC), 16.0, f"A factor above 1, or {DYNAMIC}."),
    "seed": (click.IntRange(0, 2**32 - 1), 23, "Of weights, generated data, order and dropout."),
    "do_training": (bool, True, ""),
    "do_validation": (bool, True, ""),
    "do_test": (bool, True, ""),
    "checkpoint_path": (str, None, "The folder for checkpoints."),
    "checkpoint_every_n_epochs": (_COUNT, 1, "The last epoch is saved too."),
    "resume": (bool, False, "Go on from the latest checkpoint in the folder."),
    "execution_profile": (bool, False, "Print the report of the last step."),
    "wandb": (bool, False, ""),
    "adam_m_dtype": (_choice("float16", "float32"), None, ""),
    "adam_v_dtype": (_choice("float16", "float32"), None, ""),
    "available_memory_proportion": (str, None, ""),
    "optimization_target": (_choice("cycles", "balanced", "memory"), None, ""),
    "scheduling_algorithm": (_choice("CHOOSE_BEST", "SHORTEST_PATH", "CLUSTERING"), None, ""),
    "maximum_cross_replica_sum_buffer_size": (click.IntRange(0), None, ""),
}

_MEANINGLESS = {
    "dataset_name": "nothing is downloaded; --dataset names a file of graphs",
    "wandb": "nothing is sent to Weights & Biases",
    **dict.fromkeys(("adam_m_dtype", "adam_v_dtype"), "Adam's moments are float32"),
    **dict.fromkeys(
        (
            "available_memory_proportion",
            "optimization_target",
            "scheduling_algorithm",
            "maximum_cross_replica_sum_buffer_size",
        ),
        "it steers the IPU's compiler",
    ),
}


def _option(name: str, kind: Any, default: Any, text: str) -> Any:
    text = f"No effect: {_MEANINGLESS[name]}." if name in _MEANINGLESS else text
    alone: dict[str, Any] = {"is_flag": False, "flag_value": "True"} if kind is bool else {}
    kind = click.BOOL if kind is bool else kind
    return click.option(
        f"--{name}", type=kind, default=default, help=text, show_default=True, **alone
    )


def _idle_flags(flags: SimpleNamespace, given: Collection[str]) -> Iterator[str]:
    """Yield a sentence for each flag that was given and changes nothing."""
    reasons = dict.fromkeys(UNUSED[flags.model], f"{flags.model} has no such setting")
    if not flags.generated_data:
        generated = (name for name in _FLAGS if name.startswith("generated_"))
        reasons |= {n: "the data is not generated" for n in generated if n != "generated_data"}
    if not flags.cosine_lr:
        reasons["min_lr"] = "the rate is constant without --cosine_lr"
    if not flags.checkpoint_path:
        reasons["checkpoint_every_n_epochs"] = "nothing is saved without --checkpoint_path"
    if flags.replicas == 1:
        reasons["topology"] = "there is one replica"
    for name, reason in (reasons | _MEANINGLESS).items():
        if name in given:
            yield f"--{name} has no effect here: {reason}."


def _refuse_conflicts(flags: SimpleNamespace, destinations: Destinations) -> None:
    if flags.generated_data == (flags.dataset is not None):
        raise Error(
            "Give either --dataset=FILE.npz with your graphs, or --generated_data=True. "
            "docs/guides/graph-networks.md describes the file; no data set is downloaded."
        )
    if (flags.resume or not flags.do_training) and not flags.checkpoint_path:
        flag = "--resume" if flags.resume else "--do_training=False"
        raise Error(f"{flag} takes its weights from a checkpoint. Add --checkpoint_path.")
    if not flags.do_training and (flags.execution_profile or destinations != Destinations()):
        raise Error("The report is that of a training step. Leave out --do_training=False.")
    if not (flags.do_training or flags.do_validation or flags.do_test):
        raise Error("There is nothing to do. Turn on --do_training, --do_validation or --do_test.")
    one_pass = flags.micro_batch_size * flags.replicas
    if (flags.global_batch_size or one_pass) % one_pass:
        raise Error(
            f"--global_batch_size must be a multiple of {one_pass}, which is --micro_batch_size "
            f"times --replicas, not {flags.global_batch_size}."
        )


@click.command("run_training.py", context_settings={"max_content_width": 100})
@shared.stacked(*(_option(name, *details) for name, details in _FLAGS.items()))
@shared.config_options()
@report_options("layer of the last step")
def _command(
    config_name: str | None, settings: tuple[str, ...], destinations: Destinations, **values: Any
) -> int:
    """Train a message-passing network on simulated chips, and log its loss and throughput.

    A switch is --NAME=True, --NAME=False, --NAME or --noNAME.
    """
    flags, source = SimpleNamespace(**values), click.get_current_context().get_parameter_source
    _refuse_conflicts(flags, destinations)
    config = shared.resolve_config(config_name, settings)
    for note in _idle_flags(flags, [n for n in values if source(n) is not ParameterSource.DEFAULT]):
        click.echo(f"npucc: note: {note}", err=True)

    from mpnn.run import Run

    return Run(flags, config, destinations).carry_out()


def main(arguments: Sequence[str]) -> int:
    negated = {f"--no{name}": f"--{name}=False" for name, (k, *_) in _FLAGS.items() if k is bool}
    return cli.main([negated.get(word, word) for word in arguments], _command)
