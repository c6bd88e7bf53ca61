"""For how long a task kept each core and each link busy."""

from typing import NamedTuple

import numpy as np

from npucc.backend_sim.timing.network import FIRST_SITE_LINK, SITE_LINKS
from npucc.backend_sim.timing.state import CORE_LOADS
from npucc.configs.schema import Config

_STEPS = (0, 1), (0, -1), (1, 0), (-1, 0)  # in rows and columns, as a site's links are ordered


class Loads(NamedTuple):
    cores: list[dict[str, float]]  # the cycles of each core's units and of its two own links
    links: dict[tuple[int, int], float]  # of those that were used, by their two sites


def loads_of(row: np.ndarray, config: Config) -> Loads:
    """Read a task's row of `Machine.loads`."""
    height, width = config.network.grid(config.cores)
    of_sites = row[FIRST_SITE_LINK:][: height * width * SITE_LINKS].reshape(-1, SITE_LINKS).tolist()
    of_cores = row[::-1][: CORE_LOADS * config.cores].reshape(-1, CORE_LOADS).tolist()
    cores = [
        dict(zip(("matrix", "vector", "link_in", "link_out"), (*units, *own[:2]), strict=True))
        for units, own in zip(of_cores, of_sites, strict=False)
    ]
    links: dict[tuple[int, int], float] = {}
    for site, own in enumerate(of_sites):
        for (down, across), cycles in zip(_STEPS, own[2:], strict=True):
            pair = site, (site // width + down) % height * width + (site + across) % width
            if cycles:  # a torus that is two sites wide has two links between them
                links[pair] = max(cycles, links.get(pair, 0))
    return Loads(cores, links)
