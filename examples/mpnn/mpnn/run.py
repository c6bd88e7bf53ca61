"""One run of examples/mpnn/run_training.py: data, epochs, checkpoints, evaluation and the log."""

from dataclasses import asdict, fields, replace
from math import isfinite
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import click
import numpy as np
import torch

from mpnn import checkpoints
from mpnn.checkpoints import Checkpoint
from mpnn.datasets import read_graphs
from mpnn.evaluation import evaluate
from mpnn.flags import DTYPES, WAYS
from mpnn.training import Training
from npucc.compiler.frontend.optimizers import FINITE_STEPS, LOSS_SCALE
from npucc.configs.schema import Config
from npucc.errors import Error
from npucc.quantities import duration, percent
from npucc.tools.cli import EXIT_CHECK_FAILED, output
from npucc.tools.cli.reporting import Destinations
from npucc.tools.reports.report import Report
from npucc.tools.reports.run import RUN
from npucc.tools.run.options import DYNAMIC, Options
from npucc.tools.run.system import chip_count
from npucc.tools.studies.training.schedules import SCHEDULES
from npucc.tools.workloads.graphs.generation import generate_graphs
from npucc.tools.workloads.graphs.graphs import SPLITS, UNLABELLED, Graphs
from npucc.tools.workloads.graphs.networks import EMBEDDING_MODULES, build_network
from npucc.tools.workloads.graphs.packing import Packs, Size
from npucc.tools.workloads.graphs.settings import UNUSED, Architecture

_POOL_PACKS = 8092  # of generated data, as in the benchmark


class Run:
    """One run of the script. Making it refuses bad data and checkpoints, before any long work."""

    def __init__(self, flags: SimpleNamespace, config: Config, destinations: Destinations) -> None:
        self._flags, self._config, self._destinations = flags, config, destinations
        self._step_packs = flags.global_batch_size or flags.micro_batch_size * flags.replicas
        self._size = Size(flags.n_nodes_per_pack, flags.n_edges_per_pack, flags.n_graphs_per_pack)
        self._folder = Path(flags.checkpoint_path) if flags.checkpoint_path else None
        self._options, self._steps = self._training_options(), self._generated_steps()
        chip_count(self._options)  # refuses a topology that is too small
        graphs = self._generated() if flags.generated_data else read_graphs(flags.dataset)
        self._shape = self._architecture(graphs)
        self._start = self._checkpoint_to_start_from()
        self._packs = self._packed(graphs)
        with torch.random.fork_rng():
            torch.manual_seed(flags.seed)
            self._network = build_network(self._shape, self._size.graphs)

    def carry_out(self) -> int:
        """Train and evaluate, and return the exit status."""
        self._log(f"Total Parameters: {sum(p.numel() for p in self._network.parameters()):,}")
        if self._start:
            self._load_weights(self._start)
        if "training" in self._packs and not self._train():
            return EXIT_CHECK_FAILED
        for split in SPLITS[1:]:
            if split in self._packs:
                self._evaluate(split)
        return 0

    def _log(self, line: str) -> None:
        click.echo(line, err="-" in (self._destinations.json, self._destinations.csv))

    def _inference_options(self) -> Options:
        flags = self._flags
        look_ups = {None: "auto", False: "dma", True: "one-hot"}[flags.one_hot_embedding]
        return Options(
            batch=flags.micro_batch_size,
            dtype=DTYPES[flags.dtype],
            seed=flags.seed,
            gather_scatter=(WAYS[flags.gather_scatter], f"{EMBEDDING_MODULES}={look_ups}"),
        )

    def _training_options(self) -> Options:
        flags, scale = self._flags, self._flags.loss_scaling
        return replace(
            self._inference_options(),
            train=True,
            optimizer=flags.opt,
            lr=flags.lr,
            momentum=0.0 if flags.opt == "sgd" else None,
            accumulate=self._step_packs // (flags.micro_batch_size * flags.replicas),
            loss_scale=scale if scale == DYNAMIC or scale > 1 else 0,
            chips=flags.replicas if flags.replicas > 1 else None,
            topology=flags.topology if flags.replicas > 1 else None,
        )

    def _generated_steps(self) -> int | None:
        flags, step_batches = self._flags, self._step_packs // self._flags.micro_batch_size
        if flags.generated_data and flags.generated_batches_per_epoch < step_batches:
            raise Error(
                f"--generated_batches_per_epoch is {flags.generated_batches_per_epoch}, and one "
                f"step takes {step_batches}. Give at least so many."
            )
        return flags.generated_batches_per_epoch // step_batches if flags.generated_data else None

    def _generated(self) -> Graphs:
        """Generate a pool to train on, and a step's worth for each of the other splits."""
        flags, size = self._flags, self._size
        nodes, edges = flags.generated_data_n_nodes, flags.generated_data_n_edges
        in_a_pack = max(min(size.nodes // nodes, size.edges // max(edges, 1), size.graphs), 1)
        pool = min(max(_POOL_PACKS, self._step_packs), (self._steps or 1) * self._step_packs)
        counts = np.array([pool, self._step_packs, self._step_packs]) * in_a_pack
        graphs = generate_graphs(counts.sum(), nodes, edges, flags.seed)
        return replace(graphs, split=np.repeat(range(len(SPLITS)), counts))

    def _architecture(self, graphs: Graphs) -> Architecture:
        given: dict[str, Any] = vars(graphs) | vars(self._flags)
        names = {field.name for field in fields(Architecture)} - {*UNUSED[self._flags.model]}
        return Architecture(**{name: given[name] for name in names})

    def _packed(self, graphs: Graphs) -> dict[str, Packs]:
        packed = {}
        for split in SPLITS:
            members = graphs.members(split)
            if not getattr(self._flags, f"do_{split}"):
                continue
            if np.all(graphs.labels[members] == UNLABELLED):
                lack = f"{self._flags.dataset} has no labelled {split} graph"
                if split == "training":
                    raise Error(f"{lack}. Give some the label 0 or 1, and the split 0.")
                click.echo(f"npucc: note: --do_{split} has no effect here: {lack}.", err=True)
                continue
            packed[split] = Packs.of(graphs, self._size, members)
        for split, packs in packed.items():
            shares = ", ".join(f"{name} {percent(x)}" for name, x in packs.efficiency.items())
            counts = f"{packs.used.graphs:,} graphs in {len(packs):,} packs"
            self._log(f"{split} data: {counts}; packing efficiency: {shares}")
        return packed

    def _lasting_settings(self) -> dict[str, Any]:
        """Return the settings that a run must share with its checkpoint."""
        shape = asdict(self._shape)
        settings = {name: value for name, value in shape.items() if not name.endswith("_dropout")}
        return settings | ({"opt": self._flags.opt} if self._flags.do_training else {})

    def _checkpoint_to_start_from(self) -> Checkpoint | None:
        flags, folder = self._flags, self._folder
        if folder is None:
            return None
        latest = checkpoints.latest_in(folder)
        if flags.do_training and not flags.resume:
            if latest:
                raise Error(
                    f"{folder} already has checkpoints. Add --resume to go on from {latest.name}, "
                    "or give another --checkpoint_path."
                )
        elif latest is None:
            raise Error(f"{folder} has no checkpoint. Train without --resume first.")
        start = checkpoints.read_checkpoint(latest, self._lasting_settings()) if latest else None
        if flags.do_training:
            checkpoints.prepare_folder(folder)
        if start:
            self._log(f"starting from {latest}, after epoch {start.epochs}")
        return start

    def _load_weights(self, checkpoint: Checkpoint) -> None:
        for name, parameter in self._network.named_parameters():
            parameter.detach().copy_(torch.tensor(checkpoint.array(name, tuple(parameter.shape))))

    def _train(self) -> bool:
        """Train for the remaining epochs, and return False if the loss stopped being finite."""
        flags, first = self._flags, self._start.epochs if self._start else 0
        if first >= flags.epochs:
            click.echo(f"npucc: note: all {flags.epochs} epochs are done already.", err=True)
            return True
        with output.working():
            packs, options = self._packs["training"], self._options
            training = Training(
                self._network, flags.model, packs, self._config, options, self._steps
            )
        if self._start:
            self._restore(training, self._start)
        executed = flags.executed_steps_per_epoch or (1 if flags.generated_data else None)
        for number in range(first, flags.epochs):
            lr = flags.lr
            if flags.cosine_lr:
                lr = max(flags.min_lr, lr * SCHEDULES["cosine"](number / flags.epochs))
            with output.working():
                epoch = training.epoch(number, lr, executed)
            self._log(
                f"epoch {number + 1}/{flags.epochs}: {epoch.graphs:,} graphs in "
                f"{duration(epoch.seconds)}, lr {lr:.3g}; steps: {epoch.executed_steps:,} "
                f"executed, {epoch.timed_steps:,} only timed\nloss: {epoch.loss:.6f}\n"
                f"throughput: {epoch.graphs / epoch.seconds:.2f} samples/sec"
            )
            if not isfinite(epoch.loss):
                click.echo("npucc: the loss is not finite. Try a lower --lr.", err=True)
                return False
            done = number + 1
            if self._folder and (
                done % flags.checkpoint_every_n_epochs == 0 or done == flags.epochs
            ):
                saved = Checkpoint(done, self._lasting_settings(), self._state(training))
                self._log(f"saved {saved.save(self._folder)}")
        self._load_weights(Checkpoint(flags.epochs, {}, self._state(training)))
        report = Report(training.step_report(), RUN)
        output.deliver(report, self._destinations, shows_summary=flags.execution_profile)
        return True

    def _state(self, training: Training) -> dict[str, np.ndarray]:
        """Read the chip's state, and add the parameters that the loss does not depend on."""
        state = self._network.state_dict() | training.program.read_state()
        return {name: tensor.numpy() for name, tensor in state.items()}

    def _restore(self, training: Training, checkpoint: Checkpoint) -> None:
        """Write a checkpoint's optimizer state to the chip.

        A fixed loss scale is this run's own, and so is a dynamic one unless both have it.
        """
        is_dynamic = self._flags.loss_scaling == DYNAMIC and FINITE_STEPS in checkpoint.state
        training.program.write_state(
            {
                tensor.name: checkpoint.array(tensor.name, tensor.shape)
                for tensor in training.program.binary.manifest.state
                if tensor.name.startswith("optimizer.")
                or (tensor.name.startswith("random.") and tensor.name in checkpoint.state)
                or (tensor.name in (LOSS_SCALE, FINITE_STEPS) and is_dynamic)
            }
        )

    def _evaluate(self, split: str) -> None:
        with output.working():
            options = self._inference_options()
            scores = evaluate(self._network, self._packs[split], self._config, options)
        auc = "undefined" if scores.auc is None else f"{scores.auc:.4f}"
        # Not "loss:", which a suite would take for the training loss.
        self._log(
            f"{split}: {scores.graphs:,} graphs, cross-entropy {scores.cross_entropy:.6f}, "
            f"accuracy {scores.accuracy:.4f}, AUC {auc}"
        )
