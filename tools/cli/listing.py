from collections.abc import Callable, Sequence

import click

from npucc.tools.run.options import flag_of

Listing = tuple[Sequence[str], Sequence[Sequence[object]]]


def _models() -> Listing:
    from npucc.tools.workloads.catalogue import BUILT_INS, LANGUAGE_MODELS

    rows = [
        (model.name, model.description, " ".join(map(flag_of, model.options)))
        for model in (BUILT_INS | LANGUAGE_MODELS).values()
    ]
    return ("Model", "What it is", "Options"), rows


def _configs() -> Listing:
    from npucc.configs.load import load_config, preset_names

    rows = [
        (config.name, config.description, " ".join(config.array.rates))
        for config in map(load_config, preset_names())
    ]
    return ("Config", "What it is", "Dtypes"), rows


def _topologies() -> Listing:
    from npucc.configs.topology import load_topology, topology_names

    rows = [
        (each.name, each.description, each.machine_chips, each.machines)
        for each in map(load_topology, topology_names())
    ]
    return ("Topology", "What a machine is", "Chips", "Machines"), rows


def _ops() -> Listing:
    from npucc.compiler.frontend.export import operator_table

    return ("Operator", "How it runs"), sorted(operator_table().items())


def _passes() -> Listing:
    from npucc.tools.studies.inspection.passes import NAMED_PASSES, levels, options_of

    rows = [
        (
            each.name,
            levels(each)[0],
            (each.__doc__ or "").partition("\n")[0],
            " ".join(f"{key}={str(value).lower()}" for key, value in options_of(each).items()),
        )
        for each in NAMED_PASSES
    ]
    return ("Pass", "Level", "What it does", "Options"), rows


def _optimizations() -> Listing:
    from npucc.compiler.mimic.switches import SWITCHES

    rows = [(each.label, each.turned_on_by, each.description) for each in SWITCHES]
    return ("Optimisation", "From", "What it does"), rows


_LISTINGS: dict[str, Callable[[], Listing]] = {
    "models": _models,
    "configs": _configs,
    "topologies": _topologies,
    "ops": _ops,
    "passes": _passes,
    "optimizations": _optimizations,
}


@click.command("list")
@click.argument("what", type=click.Choice(list(_LISTINGS), case_sensitive=False))
def command(what: str) -> None:
    """List the built-in models, chips, topologies, operators, passes or optimisations."""
    from npucc.tools.cli import output
    from npucc.tools.reports.terminal import table

    output.show(table(*_LISTINGS[what]()))
