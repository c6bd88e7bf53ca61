"""The chips that a program runs on together: how many, how they are joined, and how they talk."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from npucc.configs.topology import MAX_CHIPS, Topology, TopologySource, load_topology
from npucc.errors import Error

DEFAULT_RING = "ring-8"  # whose links join any number of chips when no topology is named


@dataclass(frozen=True)
class Cluster:
    """The first `chips` ranks of a topology."""

    topology: Topology
    chips: int
    algorithm: str = "ring"

    @staticmethod
    def of(options: Mapping[str, Any]) -> "Cluster | None":
        """From the `options` of a report or a manifest. None if they are for a chip on its own."""
        chips, source = options.get("chips"), options.get("topology")
        if chips is None and source is None:
            return None
        topology = topology_for(source, chips)
        if chips is not None and chips > topology.all_chips:
            machines = -(-chips // topology.machine_chips)
            raise Error(
                f"'{topology.name}' has {topology.all_chips} chip(s), not {chips}. Use fewer, or "
                f"add machines with --set topology.machines={machines}."
            )
        return Cluster(topology, chips or topology.all_chips, options.get("algorithm") or "ring")

    def to_options(self) -> dict[str, Any]:
        """What `of` takes, in a form that needs no other file."""
        topology = self.topology.to_dict()
        return {"chips": self.chips, "topology": topology, "algorithm": self.algorithm}


def topology_for(
    source: TopologySource | None, chips: int | None, overrides: Mapping[str, object] | None = None
) -> Topology:
    """The topology that is named, or else a two-way ring of so many chips."""
    if source is not None:
        return load_topology(source, overrides)
    if chips is None:
        raise Error("--set topology.KEY changes a topology. Give --topology or --chips too.")
    if chips > MAX_CHIPS:
        raise Error(f"--chips is {chips:,}. Use at most {MAX_CHIPS:,}.")
    ring = {"name": f"ring-{chips}", "description": "A two-way ring", "chips": chips}
    return load_topology(load_topology(DEFAULT_RING, ring), overrides)
