"""Options that mean the same in every command that has them."""

from collections.abc import Callable, Sequence
from dataclasses import fields
from functools import wraps
from typing import TYPE_CHECKING, Any

import click

from npucc import files
from npucc.compiler.mimic.switches import MIMICS
from npucc.compiler.optimizations import MAX_LEVEL
from npucc.tools.run.options import ALGORITHMS, DTYPES, OPTIMIZERS, PHASES, WEIGHT_DTYPES, Options

if TYPE_CHECKING:
    from npucc.configs.schema import Config

Handler = Callable[..., Any]
DEFAULT_CONFIG = "tpuv3-core"

MODEL_HELP = (
    "MODEL is a built-in name (see `npucc list models`), FILE.py:FUNCTION or MODULE:FUNCTION "
    "for a function that returns (module, example_inputs), hf:ID for a Hugging Face model or "
    "folder, a SCALE-Sim topology (.csv), IR text (.mlir, or - for standard input), or a .pt2 "
    "file, which is code that you must trust."
)


class OutputFile(click.ParamType):
    """A path that is known to be writable before any long work starts."""

    name = "file"

    def __init__(self, allows_stdout: bool = False) -> None:
        self._allows_stdout = allows_stdout

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if value == "-" and not self._allows_stdout:
            self.fail("name a file; this cannot go to standard output", param, ctx)
        if value != "-":
            files.check_writable(value)
        return value


class Percent(click.ParamType):
    """5 or 5%, as the number 5."""

    name = "percent"

    def __init__(self, most: float = 1e6) -> None:
        self._most = most

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        number = _number_or_word(str(value).strip().removesuffix("%"))
        if isinstance(number, str) or not 0 <= number <= self._most:
            self.fail(f"{value!r} is no percentage from 0 to {self._most:,.0f}", param, ctx)
        return number


def stacked(*decorators: Callable[[Handler], Handler]) -> Callable[[Handler], Handler]:
    def decorate(handler: Handler) -> Handler:
        for decorator in reversed(decorators):
            handler = decorator(handler)
        return handler

    return decorate


set_option = click.option(
    "--set", "settings", multiple=True, metavar="KEY=VALUE", help="Change a config key; repeatable."
)
save_mapping_option = click.option(
    "--save-mapping",
    "mapping_path",
    type=OutputFile(),
    help="Write every layer's schedule, to edit and give back with --mapping.",
)
json_option = click.option(
    "--json",
    "json_path",
    type=OutputFile(allows_stdout=True),
    help="Write the whole report as JSON; - is standard output.",
)


def config_options(default: str = DEFAULT_CONFIG) -> Callable[[Handler], Handler]:
    """Gives the handler `config_name` and `settings`, for `resolve_config`."""
    help_text = f"The chip: a preset, a YAML file or a SCALE-Sim .cfg.  [default: {default}]"
    name = click.option("-c", "--config", "config_name", metavar="NAME|FILE", help=help_text)
    return stacked(name, set_option)


def resolve_config(
    name: str | None, settings: Sequence[str], default: "Config | str" = DEFAULT_CONFIG
) -> "Config":
    from npucc.configs.load import load_config, parse_overrides
    from npucc.tools.cli import output

    with output.plain_warnings():
        return load_config(default if name is None else name, parse_overrides(settings))


def _number_or_word(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text.strip().lower()


# One for each field of `Options`, under the field's name.
_MODEL_OPTIONS = stacked(
    click.option("--batch", type=int, metavar="N", help="Batch size."),
    click.option("--seq", type=int, metavar="N", help="Sequence length."),
    click.option(
        "--dtype",
        type=click.Choice(DTYPES, case_sensitive=False),
        help="Cast the model and its floating inputs; int8 quantises its contractions.",
    ),
    click.option(
        "--phase",
        type=click.Choice(PHASES, case_sensitive=False),
        help="A language model's step: read a prompt of --seq tokens, or add token number --seq.",
    ),
    click.option("--context", type=int, metavar="N", help="Tokens that the KV cache holds."),
    click.option(
        "--weight-dtype",
        type=click.Choice(WEIGHT_DTYPES, case_sensitive=False),
        help="Store a language model's weights so, with group scales, and expand them on chip.",
    ),
    click.option("--seed", type=int, default=0, metavar="N", help="Seed of weights and inputs."),
    click.option(
        "--no-weights",
        "weights",
        flag_value=False,
        default=True,
        help="Timing only: allocate no tensor and check no value.",
    ),
    click.option(
        "-O",
        "optimize",
        type=click.IntRange(0, MAX_LEVEL),
        default=MAX_LEVEL,
        metavar="LEVEL",
        help=f"Optimisation level, -O0 to -O{MAX_LEVEL} (the default).",
    ),
    click.option(
        "--enable",
        multiple=True,
        metavar="NAME",
        help="Add one of `npucc list optimizations` to the level's; repeatable.",
    ),
    click.option("--disable", multiple=True, metavar="NAME", help="Leave one out; repeatable."),
    click.option(
        "--gather-scatter",
        multiple=True,
        metavar="[MODULE=]WAY",
        help="dma, one-hot, or auto (the default) for the quicker; repeatable.",
    ),
    click.option("--autotune", is_flag=True, help="Pick each schedule by simulating the best few."),
    click.option("--mapping", metavar="FILE", help="Use the schedules in this file."),
    click.option(
        "--mimic",
        type=click.Choice(MIMICS, case_sensitive=False),
        help="Make that compiler's choices instead of the best ones, to predict a real TPU.",
    ),
    click.option("--chips", type=int, metavar="N", help="Chips that share the work."),
    click.option(
        "--topology",
        metavar="NAME|FILE",
        help="How they are joined: one of `npucc list topologies`, a YAML file or the output of "
        "`nvidia-smi topo -m`. --set topology.KEY=VALUE changes it.  [default: a ring]",
    ),
    click.option(
        "--algorithm",
        type=click.Choice(ALGORITHMS, case_sensitive=False),
        help="Of all-reduce.  [default: ring]",
    ),
    click.option("--train", is_flag=True, help="One training step: forward, backward and update."),
    click.option(
        "--optimizer",
        type=click.Choice(list(OPTIMIZERS), case_sensitive=False),
        help="[default: sgd]",
    ),
    click.option("--lr", type=float, metavar="X", help="Learning rate.  [default: 0.001]"),
    click.option("--momentum", type=float, metavar="X", help="Of sgd.  [default: 0.9]"),
    click.option("--weight-decay", type=float, metavar="X", help="[default: 0; 0.01 for adamw]"),
    click.option("--betas", type=float, nargs=2, metavar="X Y", help="Of adam and adamw."),
    click.option("--eps", type=float, metavar="X", help="Of adam and adamw."),
    click.option("--accumulate", type=int, metavar="N", help="Batches for each update."),
    click.option(
        "--loss-scale",
        type=_number_or_word,
        metavar="X|dynamic",
        help="Factor on the loss; 0 for none.  [default: dynamic with fp16]",
    ),
    click.option(
        "--bucket-size",
        type=float,
        metavar="MIB",
        help="Gradients that chips exchange at once, as DDP's bucket_cap_mb.  [default: 25]",
    ),
)


def _with_topology_settings(arguments: dict[str, Any]) -> dict[str, Any]:
    """Move each `--set topology.KEY=VALUE` from the chip's settings into the topology."""
    prefix, settings = "topology.", arguments.get("settings", ())
    own = [each for each in settings if each.strip().lower().startswith(prefix)]
    if not own:
        return arguments
    from npucc.configs.load import parse_overrides
    from npucc.tools.run.system import topology_for

    overrides = {key.removeprefix(prefix): value for key, value in parse_overrides(own).items()}
    topology = topology_for(arguments["topology"], arguments["chips"], overrides).to_dict()
    others = tuple(each for each in settings if each not in own)
    return arguments | {"topology": topology, "settings": others}


def model_options(handler: Handler, **fixed: Any) -> Handler:
    """Gives the handler `options`, an `Options`."""

    @wraps(handler)
    def gathered(**arguments: Any) -> Any:
        arguments = _with_topology_settings(arguments)
        chosen = {field.name: arguments.pop(field.name) for field in fields(Options)}
        return handler(options=Options(**chosen | fixed), **arguments)

    return _MODEL_OPTIONS(gathered)


def training_options(handler: Handler) -> Handler:
    """As `model_options`, for a command in which --train goes without saying."""
    return model_options(handler, train=True)
