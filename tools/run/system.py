"""The hardware that a program runs on: a chip, and how many of them are joined in which way."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any

from npucc.configs.load import ConfigSource, load_config
from npucc.configs.schema import Config
from npucc.configs.topology import MAX_CHIPS, Topology, chip_topology, load_topology
from npucc.configs.validation import canonical_key
from npucc.errors import Error
from npucc.ir.binary import Binary
from npucc.tools.run.layout_words import degrees_of
from npucc.tools.run.options import Options, Parallelism

_TOPOLOGY_PREFIX = "topology."


@dataclass(frozen=True)
class System:
    """The first `chips` ranks of a topology, each a chip like `chip`. By default, one alone."""

    chip: Config
    chips: int = 1
    has_links: bool = False  # whether links are simulated, which even one chip may ask for
    named_topology: Topology | None = None
    algorithm: str = "ring"  # of all-reduce

    @staticmethod
    def of(chip: Config, parallelism: Parallelism) -> "System":
        named = None if parallelism.topology is None else load_topology(parallelism.topology)
        algorithm = parallelism.algorithm or "ring"
        return System(chip, chip_count(parallelism), parallelism.has_links, named, algorithm)

    @staticmethod
    def of_binary(binary: Binary, chip: Config | None = None) -> "System":
        """Give the system that a binary was compiled for, or the same one of another chip."""
        mesh = binary.manifest.mesh
        named = None if mesh.topology is None else load_topology(mesh.topology)
        return System(chip or binary.config, mesh.all_chips, bool(mesh.axes), named, mesh.algorithm)

    @cached_property
    def topology(self) -> Topology:
        """The topology that was named, or else one of the chip's own links."""
        return self.named_topology or chip_topology(self.chip, self.chips)

    def to_options(self) -> dict[str, Any]:
        """Give the options of `Parallelism` as a report states them, needing no other file."""
        if not self.has_links:
            return {}
        topology = self.topology.to_dict()
        return {"chips": self.chips, "topology": topology, "algorithm": self.algorithm}


def chip_count(parallelism: Parallelism) -> int:
    """Count the chips that were asked for, and refuse more than the topology has."""
    chips = parallelism.asked_chips
    if parallelism.topology is None:
        if (chips or 1) > MAX_CHIPS:
            raise Error(f"--chips is {chips:,}. Use at most {MAX_CHIPS:,}.")
        return chips or 1
    topology = load_topology(parallelism.topology)
    if chips is not None and chips > topology.all_chips:
        machines = -(-chips // topology.machine_chips)
        raise Error(
            f"'{topology.name}' has {topology.all_chips} chip(s), not {chips}. Use fewer, or "
            f"add machines with --set topology.machines={machines}."
        )
    return chips or topology.all_chips


def degrees_for(options: Options) -> dict[str, int]:
    """Give the size of every axis. Without a layout, chips replicate training and split a step."""
    chips = chip_count(options)
    return degrees_of(options.parallel or {"dp" if options.train else "tp": chips})


def data_ranks(options: Options) -> int:
    return prod(size for name, size in degrees_for(options).items() if name not in ("tp", "pp"))


def load_chip(
    source: ConfigSource, overrides: Mapping[str, Any] | None, options: Options
) -> tuple[Config, Options]:
    """Load a chip with its overrides. Those that begin with `topology.` go into the options."""
    if not isinstance(overrides, Mapping):
        return load_config(source, overrides), options
    of_links = {key: v for key, v in overrides.items() if str(key).startswith(_TOPOLOGY_PREFIX)}
    chip = load_config(source, {key: v for key, v in overrides.items() if key not in of_links})
    refuse_unused_links(overrides, options.has_links, options.topology is not None)
    if not of_links:
        return chip, options
    if not options.has_links:
        raise Error("--set topology.KEY changes a topology. Give --topology or --chips too.")
    changes = {key.removeprefix(_TOPOLOGY_PREFIX): value for key, value in of_links.items()}
    if options.topology is None:
        topology = chip_topology(chip, chip_count(options), changes)
    else:
        topology = load_topology(options.topology, changes)
    return chip, replace(options, topology=topology.to_dict())


def refuse_unused_links(keys: Iterable[object], has_links: bool, has_topology: bool) -> None:
    """Refuse a setting of the chip's own links where those join nothing."""
    key = next((key for key in map(canonical_key, keys) if key.partition(".")[0] == "links"), None)
    if key and has_topology:
        raise Error(
            f"--set {key} has no effect, since the chips are joined by a topology and not by their "
            "own links. Leave it out, or give --set topology.link.KEY with the model."
        )
    if key and not has_links:
        raise Error(f"--set {key} has no effect on a chip alone. Leave it out, or give --chips.")
