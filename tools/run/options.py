"""The choices, other than the chip, that decide what a model is compiled to.

Each concern is a class, and each option is declared once, as its field. The command line's flags,
the Python keywords, a scenario's keys and a report's `options` are all derived from these fields.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from math import prod
from numbers import Integral, Real
from typing import Any, Self

from npucc.compiler.gather_scatter import parse_rules
from npucc.compiler.mimic.switches import MIMICS, enabled_switches
from npucc.compiler.optimizations import MAX_LEVEL
from npucc.errors import Error, suggestion
from npucc.tools.run.layout_words import degrees_of, group_of, spelt, styles_of
from npucc.tools.run.plugins.loading import label_of, plugins_of

NARROW_DTYPES = ("int8", "fp8", "fp8e5m2", "mxfp8", "mxfp4")
WEIGHT_DTYPES = ("int8", "int4", "fp8", "fp8e5m2", "mxfp8", "mxfp4", "nvfp4")
KV_DTYPES = ("fp8", "fp8e5m2", "int8")
DYNAMIC = "dynamic"
MAX_ACCUMULATE = 256
MAX_SEED = 2**32 - 1
_MAX_SIZE = 2**24
_MAX_SKEW = 16

# The settings that each optimizer has, with their defaults.
_ADAM = {"lr": 1e-3, "weight_decay": 0.0, "betas": (0.9, 0.999), "eps": 1e-8}
OPTIMIZERS: dict[str, dict[str, Any]] = {
    "sgd": {"lr": 1e-3, "momentum": 0.9, "weight_decay": 0.0},
    "adam": _ADAM,
    "adamw": _ADAM | {"weight_decay": 0.01},
}
_OPTIMIZER_SETTINGS = {name for settings in OPTIMIZERS.values() for name in settings}


def option(help: str, default: Any = None, **traits: Any) -> Any:
    """Declare an option. Its traits are `choices`, `limits`, `metavar` and a `flag` of its own."""
    return field(default=default, metadata={"help": help, **traits})


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


class OptionNotTaken(Error):
    """A model was given an option that means nothing to it."""

    def __init__(self, model: str, option: str, advice: str = "") -> None:
        super().__init__(f"{model} takes no {flag_of(option)}. Leave the option out{advice}.")
        self.option = option


@dataclass(frozen=True, kw_only=True)
class Concern:
    """A group of options. Making one refuses a value that its field's traits do not allow."""

    def __post_init__(self) -> None:
        for each in fields(self):
            value, traits = getattr(self, each.name), each.metadata
            if each.default == ():  # a repeatable option, of which Python may give one alone
                is_many = isinstance(value, Iterable) and not isinstance(value, str)
                value = tuple(value) if is_many else () if value is None else (value,)
            elif value is not None and "choices" in traits:
                _require_choice(each.name, value, traits["choices"])
            elif value is not each.default and "limits" in traits:
                value = _whole_number(each.name, value, *traits["limits"])
            object.__setattr__(self, each.name, value)

    def of(self, *concerns: type["Concern"]) -> dict[str, Any]:
        """Give the values of the options that belong to these concerns."""
        return {each.name: getattr(self, each.name) for c in concerns for each in fields(c)}


@dataclass(frozen=True, kw_only=True)
class ModelOptions(Concern):
    """The options that say which model is built, in which shapes and types."""

    batch: int | None = option("Batch size.", limits=(1, _MAX_SIZE))
    seq: int | None = option("Sequence length.", limits=(1, _MAX_SIZE))
    dtype: str | None = option(
        "Cast the model and its floating inputs; int8 and those after it quantise its products.",
        choices=("fp32", "bf16", "fp16", *NARROW_DTYPES),
    )
    phase: str | None = option(
        "A language model's step: read a prompt of --seq tokens, or add token number --seq.",
        choices=("prefill", "decode"),
    )
    context: int | None = option("Tokens that the KV cache holds.", limits=(1, _MAX_SIZE))
    cached: int | None = option("Tokens in the cache before a prefill's.", limits=(1, _MAX_SIZE))
    positions: tuple[int, ...] = option(
        "Decode one sequence at each of these positions.", (), metavar="N,N,..."
    )
    routing_skew: float | None = option(
        "Without weights, the nth likeliest expert has the weight n^-X.  [default: 0]"
    )

    dynamic: tuple[str, ...] = option(
        "Compile one binary for every batch or seq in a range; repeatable.",
        (),
        metavar="batch|seq=LEAST:MOST",
    )
    weights: bool = option("Timing only: allocate no tensor and check no value.", True)
    seed: int = option("Seed of weights and inputs.", 0, limits=(0, MAX_SEED))

    def __post_init__(self) -> None:
        super().__post_init__()
        dynamic_ranges(self.dynamic)
        words = (word for each in self.positions for word in str(each).replace(",", " ").split())
        numbers = (int(w) if w.isascii() and w.isdigit() and len(w) < 10 else w for w in words)
        positions = tuple(_whole_number("positions", each, 0, _MAX_SIZE) for each in numbers)
        object.__setattr__(self, "positions", positions)
        skew = self.routing_skew
        if skew is not None and not (isinstance(skew, Real) and 0 <= skew <= _MAX_SKEW):
            raise Error(f"--routing-skew must be from 0 to {_MAX_SKEW}, not {skew!r}.")


def dynamic_ranges(texts: Collection[str]) -> dict[str, tuple[int, int]]:
    """Read the values of `--dynamic`."""
    ranges = {}
    for text in texts:
        found = re.fullmatch(
            r"(batch|seq)=(?:([0-9]{1,8}):)?([0-9]{1,8})", str(text).replace(" ", "")
        )
        if (
            not found
            or not 1 <= int(found[2] or 1) < int(found[3]) <= _MAX_SIZE
            or found[1] in ranges
        ):
            raise Error(
                f"--dynamic {text}: give batch or seq once, with the least size and a larger one, "
                "as in seq=16:512."
            )
        ranges[found[1]] = int(found[2] or 1), int(found[3])
    return ranges


# The model options that say how to build a model, which a user's own module has settled already.
BUILD_OPTIONS = ("batch", "seq", "phase", "context", "cached", "positions")


@dataclass(frozen=True, kw_only=True)
class Formats(Concern):
    """How weights and caches are stored, beside what `dtype` says."""

    weight_dtype: str | None = option("Store the weights so, with scales.", choices=WEIGHT_DTYPES)
    kv_dtype: str | None = option("Store the KV cache so.", choices=KV_DTYPES)
    sparsity: str | None = option("Keep the N largest of every M weights.", metavar="N:M")
    formats: str | None = option("Choose these four by layer, in a YAML file.", metavar="FILE")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.formats is not None:
            object.__setattr__(self, "formats", str(self.formats))
        if self.sparsity is not None:
            from npucc.configs.schema import parse_sparsity  # which imports pydantic

            try:
                object.__setattr__(
                    self, "sparsity", "{}:{}".format(*parse_sparsity(str(self.sparsity)))
                )
            except ValueError as error:
                raise Error(f"--sparsity {self.sparsity}: {error}.") from None


@dataclass(frozen=True, kw_only=True)
class Plugins(Concern):
    """Users' own passes, units and policies."""

    plugin: tuple[Any, ...] = option(
        "Use the passes, units and policies of this file or installed plugin; repeatable.",
        (),
        metavar="FILE.py|NAME",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "plugin", plugins_of(self.plugin))


@dataclass(frozen=True, kw_only=True)
class CompileOptions(Plugins):
    """How the compiler maps a graph to a chip."""

    optimize: int = option(
        f"Optimisation level, -O0 to -O{MAX_LEVEL} (the default).",
        MAX_LEVEL,
        flag="-O",
        metavar="LEVEL",
    )
    enable: tuple[str, ...] = option(
        "Add one of `npucc list optimizations` to the level's; repeatable.", (), metavar="NAME"
    )
    disable: tuple[str, ...] = option("Leave one out; repeatable.", (), metavar="NAME")
    gather_scatter: tuple[str, ...] = option(
        "dma, one-hot, or auto (the default) for the quicker; repeatable.",
        (),
        metavar="[MODULE=]WAY",
    )
    autotune: bool = option("Pick each schedule by simulating the best few.", False)
    mapping: str | None = option("Use the schedules in this file.", metavar="FILE")
    mimic: str | None = option(
        "Make that compiler's choices instead of the best ones, to predict a real TPU.",
        choices=MIMICS,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        enabled_switches(self.optimize, self.enable, self.disable, self.mimic)
        parse_rules(self.gather_scatter)
        if self.mapping is not None:
            object.__setattr__(self, "mapping", str(self.mapping))


@dataclass(frozen=True, kw_only=True)
class Parallelism(Concern):
    """The chips that share the work, and how they are joined. By default there is one alone."""

    chips: int | None = option("Chips that share the work.", limits=(1, _MAX_SIZE))
    # From Python, also plain data.
    topology: Any = option(  # noqa: RUF009
        "How they are joined: one of `npucc list topologies`, a YAML file or the output of "
        "`nvidia-smi topo -m`. --set topology.KEY=VALUE changes it.  [default: a ring]",
        metavar="NAME|FILE",
    )
    algorithm: str | None = option(
        "Of all-reduce.  [default: ring]", choices=("ring", "tree", "hierarchical")
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.algorithm and not self.has_links:
            raise Error("--algorithm is for several chips. Add --chips or --topology.")

    @property
    def has_links(self) -> bool:
        return self.chips is not None or self.topology is not None

    @property
    def asked_chips(self) -> int | None:
        return self.chips


@dataclass(frozen=True, kw_only=True)
class Layout(Parallelism):
    """How the work is divided among those chips."""

    # From Python, also a dict.
    parallel: Any = option(  # noqa: RUF009
        "The sizes of the axes dp, fsdp, tp, pp and ep; one that is left out is 1.",
        metavar="AXIS=N,...",
    )
    micro_batches: int | None = option("Parts into which each --batch is cut.", limits=(1, 4096))
    interleave: int | None = option("Chunks of layers on each stage of pp.", limits=(1, 64))
    sequence_parallel: bool = option("With tp, also cut the tokens between products.", False)
    tp_plan: tuple[str, ...] = option(
        "Cut these layers' weights so under tp; repeatable.",
        (),
        metavar="MODULE=colwise|rowwise|whole",
    )
    expert_capacity: float | None = option(
        "With ep, the rows that one chip can send another, as a multiple of the mean.  "
        "[default: all of them with weights, and else 1.25]"
    )

    def __post_init__(self) -> None:
        if isinstance(self.tp_plan, Mapping):
            object.__setattr__(self, "tp_plan", [f"{k}={v}" for k, v in self.tp_plan.items()])
        if self.parallel is not None:
            object.__setattr__(self, "parallel", spelt(degrees_of(self.parallel)))
        super().__post_init__()
        styles_of(self.tp_plan)
        degrees = degrees_of(self.parallel or "dp=1")
        if self.parallel and self.chips not in (None, self.asked_chips):
            raise Error(
                f"--parallel {self.parallel} takes {self.asked_chips:,} chips, and --chips is "
                f"{self.chips:,}. Leave --chips out."
            )
        for name, axis in _AXIS_OF.items():
            is_neutral = name == "interleave" and self.interleave == 1
            if getattr(self, name) and degrees[axis] == 1 and not is_neutral:
                raise Error(f"{flag_of(name)} needs --parallel with {axis} above 1. Leave it out.")
        if (self.interleave or 1) > 1 and (self.micro_batches or 1) % degrees["pp"]:
            raise Error(
                f"With --interleave, --micro-batches must be a multiple of pp={degrees['pp']}."
            )
        capacity = self.expert_capacity
        if capacity is not None and not (isinstance(capacity, Real) and 1 <= capacity <= _MAX_SIZE):
            raise Error(f"--expert-capacity must be a number of 1 or more, not {capacity!r}.")

    @property
    def has_links(self) -> bool:
        return super().has_links or self.parallel is not None or (self.micro_batches or 1) > 1

    @property
    def asked_chips(self) -> int | None:
        return prod(degrees_of(self.parallel).values()) if self.parallel else self.chips


_AXIS_OF = {"interleave": "pp", "sequence_parallel": "tp", "tp_plan": "tp", "expert_capacity": "ep"}
LAYOUT_OPTIONS = ("parallel", "micro_batches", *_AXIS_OF)
NOT_PLANNED = (*LAYOUT_OPTIONS, "weights", "accumulate", "dynamic", "algorithm", "keep", "offload")


@dataclass(frozen=True, kw_only=True)
class Training(Concern):
    """Whether the workload is a training step, and its settings. None stands for the default."""

    train: bool = option("One training step: forward, backward and update.", False)
    optimizer: str | None = option("[default: sgd]", choices=tuple(OPTIMIZERS))
    lr: float | None = option("Learning rate.  [default: 0.001]")
    momentum: float | None = option("Of sgd.  [default: 0.9]")
    weight_decay: float | None = option("[default: 0; 0.01 for adamw]")
    betas: tuple[float, float] | None = option("Of adam and adamw.", metavar="X Y")
    eps: float | None = option("Of adam and adamw.")
    accumulate: int | None = option("Batches for each update.")
    loss_scale: float | str | None = option(
        "Factor on the loss; 0 for none.  [default: dynamic with fp16]", metavar="X|dynamic"
    )
    bucket_size: float | None = option(
        "Gradients that chips exchange at once, as DDP's bucket_cap_mb.  [default: 25]",
        metavar="MIB",
    )
    clip_grad_norm: float | None = option("Shrink the gradients to this norm, if theirs is larger.")
    param_group: tuple[str, ...] = option(
        "Give the parameters that match their own lr or weight_decay; repeatable.",
        (),
        metavar="PATTERN:KEY=X,...",
    )
    recompute: str | None = option(
        "Make activations again in the backward pass: all within a block, or all but the results "
        "of its layers with weights.  [default: none]",
        choices=("none", "selective", "full"),
    )
    keep: tuple[str, ...] = option(
        "With --recompute, keep the results of these modules; repeatable.", (), metavar="MODULE"
    )
    offload: tuple[str, ...] = option(
        "Keep the results of these modules, or each block's `inputs`, on the host; repeatable.",
        (),
        metavar="MODULE|inputs",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        optimizer = self.optimizer or "sgd"
        for name, value in self.of(Training).items():
            if name == "train" or value is None or value == ():
                continue
            if not self.train:
                raise Error(
                    f"{flag_of(name)} is a setting of training. Add --train, or leave it out."
                )
            if name in _OPTIMIZER_SETTINGS and name not in OPTIMIZERS[optimizer]:
                raise Error(f"The optimizer {optimizer} has no {flag_of(name)}. Leave it out.")
            if name not in ("optimizer", "param_group", "recompute", "keep", "offload"):
                check_setting(name, value)
        if any("lr" in group_of(text)[1] for text in self.param_group) and self.lr == 0:
            raise Error("A group's lr follows --lr in proportion, so --lr cannot be 0.")
        if self.keep and self.recompute in (None, "none"):
            raise Error("--keep makes an exception to --recompute. Add that, or leave it out.")


@dataclass(frozen=True, kw_only=True)
class Caching(Concern):
    """Whether work is kept between runs. It changes no result, so no report states it."""

    cache: bool = option("Neither use nor keep captured models and schedules.", True)


@dataclass(frozen=True, kw_only=True)
class Options(Caching, Training, Layout, CompileOptions, Formats, ModelOptions):
    """The options of every concern. Code that needs only one asks for that one's type."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.train and self.dtype in NARROW_DTYPES:
            raise Error(
                f"A model cannot train in {self.dtype}. Use fp32, or bf16 or fp16 for mixed "
                "precision."
            )
        for name in (name for name, value in self.of(Formats).items() if value and self.train):
            raise Error(f"Training changes the weights, so it takes no {flag_of(name)}.")
        if self.bucket_size is not None and not self.has_links:
            raise Error("--bucket-size is for several chips. Add --chips or --topology.")
        if (self.accumulate or 1) > 1 and (self.parallel or self.micro_batches or self.offload):
            raise Error(
                "--accumulate is for plain replicas. Use a larger --batch in --micro-batches."
            )
        if self.dynamic and (self.parallel or self.micro_batches):
            raise Error("A layout needs fixed shapes. Leave out --dynamic.")

    @property
    def has_links(self) -> bool:
        return super().has_links or bool(self.offload)

    @property
    def prefers_step(self) -> bool:
        """Whether a language model runs as a step with its cache, even without a phase."""
        return bool(self.weight_dtype or self.kv_dtype)

    def with_training_defaults(self) -> Self:
        """Give a value to each setting that the training step has."""
        defaults: dict[str, Any] = {**OPTIMIZERS[self.optimizer or "sgd"], "optimizer": "sgd"}
        if self.dtype == "fp16":
            defaults["loss_scale"] = DYNAMIC
        return replace(self, **{n: v for n, v in defaults.items() if getattr(self, n) is None})

    def to_dict(self) -> dict[str, Any]:
        """Give the `options` of a report, which states the seed apart."""
        names = option_names(Options, without=("seed", *option_names(Caching)))
        items = ((name, getattr(self, name)) for name in names)
        data = {name: list(value) if isinstance(value, tuple) else value for name, value in items}
        return data | {"plugin": list(map(label_of, self.plugin))}


def option_names(*concerns: type[Concern], without: Collection[str] = ()) -> tuple[str, ...]:
    return tuple(each.name for c in concerns for each in fields(c) if each.name not in without)


def options_from(given: Mapping[str, Any], names: Collection[str], taker: str) -> dict[str, Any]:
    """Return the keywords that `taker` was given, and refuse one that is not among `names`."""
    for name in given:
        if name not in names:
            raise Error(
                f"{taker} takes no '{name}'.{suggestion(name, names)} Its options are "
                f"{', '.join(names)}."
            )
    return dict(given)


def _require_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise Error(
            f"There is no {name.replace('_', ' ')} {value!r}.{suggestion(str(value), choices)} "
            f"Use one of {', '.join(choices)}."
        )


def _whole_number(name: str, value: Any, least: int, most: int) -> int:
    if (
        isinstance(value, bool)
        or not isinstance(value, Integral)
        or not least <= int(value) <= most
    ):
        raise Error(
            f"{flag_of(name)} must be a whole number from {least} to {most:,}, not {value!r}."
        )
    return int(value)


def check_setting(name: str, value: Any) -> None:
    """Refuse a value that a numeric setting of training cannot have."""

    def is_number(value: Any, limit: float = 3e38) -> bool:  # what fp32 holds
        return isinstance(value, Real) and not isinstance(value, bool) and 0 <= float(value) < limit

    is_valid, wanted = is_number(value), "a finite number, 0 or more"
    if name == "betas":
        is_pair = isinstance(value, tuple | list) and len(value) == 2
        is_valid = is_pair and all(is_number(beta, 1) for beta in value)
        wanted = "two numbers, each at least 0 and below 1"
    elif name == "accumulate":
        is_valid = is_valid and isinstance(value, int) and 1 <= value <= MAX_ACCUMULATE
        wanted = f"a whole number from 1 to {MAX_ACCUMULATE}"
    elif name == "bucket_size":
        is_valid, wanted = is_number(value, 2**30) and value > 0, "a number of MiB above 0"
    elif name == "loss_scale":
        is_valid, wanted = is_valid or value == DYNAMIC, f"a factor, {DYNAMIC}, or 0 for none"
    if not is_valid:
        raise Error(f"{flag_of(name)} must be {wanted}, not {value!r}.")
