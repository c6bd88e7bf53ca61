"""Options that mean the same in every command that has them."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import Field, fields
from functools import wraps
from typing import TYPE_CHECKING, Any, get_type_hints

import click

from npucc import files
from npucc.tools.cli.messages import plain_warnings
from npucc.tools.run.options import Concern, Options, flag_of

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
    """Reads 5 or 5% as the number 5."""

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


pool_options = stacked(
    click.option(
        "-j",
        "--jobs",
        type=int,
        metavar="N",
        help="Local processes.  [default: one for each processor]",
    ),
    click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster instead."),
)


def config_options(default: str = DEFAULT_CONFIG) -> Callable[[Handler], Handler]:
    """Give the handler `config_name` and `settings`, for `resolve_config`."""
    help_text = f"The chip: a preset, a YAML file or a SCALE-Sim .cfg.  [default: {default}]"
    name = click.option("-c", "--config", "config_name", metavar="NAME|FILE", help=help_text)
    return stacked(name, set_option)


def resolve_config(
    name: str | None, settings: Sequence[str], default: "Config | str" = DEFAULT_CONFIG
) -> "Config":
    from npucc.configs.load import load_config, parse_overrides

    with plain_warnings():
        return load_config(default if name is None else name, parse_overrides(settings))


def resolve_chip(
    name: str | None, settings: Sequence[str], options: Options
) -> tuple["Config", Options]:
    """Load the chip, and move each `--set topology.KEY=VALUE` into the options."""
    from npucc.configs.load import parse_overrides
    from npucc.tools.run.system import load_chip

    with plain_warnings():
        return load_chip(name or DEFAULT_CONFIG, parse_overrides(settings), options)


def _number_or_word(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text.strip().lower()


_TYPES: dict[object, tuple[Any, str | None]] = {
    int: (int, "N"),
    float: (float, "X"),
    float | str: (_number_or_word, None),
    tuple[float, float]: ((float, float), None),
    files.PathLike: (OutputFile(), None),
}


def _flag(field: Field, hint: Any) -> Callable[[Handler], Handler]:
    """Derive an option's flag from its field."""
    name, traits = field.name, field.metadata
    settings: dict[str, Any] = {"help": traits["help"], "default": field.default}
    flag = traits.get("flag", flag_of(f"no_{name}" if field.default is True else name))
    if traits.get("is_pair"):
        flag = f"{flag_of(name)}/{flag}"
    elif hint is bool:
        settings["flag_value"] = not field.default
    elif "choices" in traits:
        settings["type"] = click.Choice(traits["choices"], case_sensitive=False)
    else:
        kind, metavar = next((v for k, v in _TYPES.items() if hint in (k, k | None)), (str, None))  # type: ignore[operator]
        settings |= {"type": kind, "metavar": traits.get("metavar", metavar)}
        settings["multiple"] = field.default == ()
    return click.option(flag, name, **settings)


def flags_of(
    concern: type[Concern], keyword: str, without: Collection[str] = (), **fixed: Any
) -> Callable[[Handler], Handler]:
    """Give a command a flag for each option of `concern`, and its handler one value for all."""
    hints = get_type_hints(concern)
    offered = [field for field in fields(concern) if field.name not in without]

    def decorate(handler: Handler) -> Handler:
        @wraps(handler)
        def gathered(**arguments: Any) -> Any:
            given = {field.name: arguments.pop(field.name) for field in offered}
            return handler(**arguments, **{keyword: concern(**given | fixed)})

        return stacked(*(_flag(field, hints[field.name]) for field in offered))(gathered)

    return decorate


model_options = flags_of(Options, "options")
