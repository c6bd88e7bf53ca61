"""The load of each core, and of each link between the sites of a mesh or torus."""

from typing import Any

from npucc.configs.schema import Config


def grid_figures(timing: Any, config: Config) -> dict[str, Any] | None:
    """Give the shares of a run for which they were busy. A chip of one core has none."""
    if config.cores == 1:
        return None
    loads, (rows, columns) = timing.loads, config.network.grid(config.cores)

    def share(cycles: float) -> float:
        return round(min(cycles / max(timing.total.cycles, 1), 1.0), 4)

    cores = [
        {"kind": kind.name} | {name: share(cycles) for name, cycles in loads.cores[n].items()}
        for kind in config.by_kind()
        for n in kind.numbers
    ]
    links = [{"from": a, "to": b, "busy": share(cycles)} for (a, b), cycles in loads.links.items()]
    return {"rows": rows, "columns": columns, "cores": cores, "links": links}
