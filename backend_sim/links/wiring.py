"""The messages of one step of a collective, and the links that they cross."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from npucc.backend_sim.links.fabric import Fabric

Pair = tuple[int, int, int]  # source, target, lane


class Wiring:
    """The senders, receivers and links of a step's messages. Many steps share one.

    A message may stand for several `rounds` of a ring, each of which takes the route's latency.
    """

    def __init__(self, fabric: Fabric, pairs: Sequence[Pair], rounds: Sequence[int] = (1,)) -> None:
        routes = {pair: fabric.route(*pair) for pair in dict.fromkeys(pairs)}
        self.routes = [routes[pair] for pair in pairs]
        self.sources, self.targets, _ = np.array(pairs).T
        self.latency_seconds = np.array([route.latency_seconds for route in self.routes]) * rounds
        # An entry for each link of each message.
        self.links = np.array([link for route in self.routes for link in route.links])
        self.messages = np.repeat(range(len(pairs)), [len(route.links) for route in self.routes])
        self.of_rank: dict[int, list[int]] = defaultdict(list)
        for message, (source, target, _) in enumerate(pairs):
            self.of_rank[source].append(message)
            self.of_rank[target].append(message)


class CollectiveStep(NamedTuple):
    """The messages of a collective that can be under way at once."""

    wiring: Wiring
    firsts: np.ndarray  # each message's elements; an empty message is not sent
    ends: np.ndarray
    adds: bool  # to what the target holds
