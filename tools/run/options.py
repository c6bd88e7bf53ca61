"""The choices, other than the chip, that decide what a model is compiled to."""

from dataclasses import asdict, dataclass, replace
from numbers import Real
from typing import Any

from npucc.compiler.gather_scatter import parse_rules
from npucc.compiler.mimic.switches import enabled_switches
from npucc.compiler.optimizations import MAX_LEVEL
from npucc.errors import Error, suggestion

DTYPES = ("fp32", "bf16", "fp16", "int8")
PHASES = ("prefill", "decode")
WEIGHT_DTYPES = ("int8", "int4")
DYNAMIC = "dynamic"
MAX_ACCUMULATE = 256
ALGORITHMS = ("ring", "tree", "hierarchical")

# The settings that each optimizer has, with their defaults.
_ADAM = {"lr": 1e-3, "weight_decay": 0.0, "betas": (0.9, 0.999), "eps": 1e-8}
OPTIMIZERS: dict[str, dict[str, Any]] = {
    "sgd": {"lr": 1e-3, "momentum": 0.9, "weight_decay": 0.0},
    "adam": _ADAM,
    "adamw": _ADAM | {"weight_decay": 0.01},
}
_OPTIMIZER_SETTINGS = ("lr", "momentum", "weight_decay", "betas", "eps")
TRAINING_SETTINGS = ("optimizer", *_OPTIMIZER_SETTINGS, "accumulate", "loss_scale", "bucket_size")
CLUSTER_SETTINGS = ("chips", "topology", "algorithm")


@dataclass(frozen=True)
class Options:
    batch: int | None = None
    seq: int | None = None
    dtype: str | None = None  # None keeps the model's own types
    phase: str | None = None  # of a language model
    context: int | None = None  # the tokens that its cache holds
    weight_dtype: str | None = None
    weights: bool = True
    seed: int = 0
    optimize: int = MAX_LEVEL
    enable: tuple[str, ...] = ()  # optimisations beyond the level's
    disable: tuple[str, ...] = ()
    gather_scatter: tuple[str, ...] = ()  # each WAY or MODULE=WAY
    autotune: bool = False
    mapping: str | None = None  # a file of schedules
    mimic: str | None = None  # the compiler whose choices to make
    chips: int | None = None  # None is all of the topology's, or else one on its own
    topology: Any = None  # a preset's name, a file or plain data; None is a ring of the chips
    algorithm: str | None = None  # of all-reduce
    train: bool = False  # a whole training step. The rest are its settings; None is the default
    optimizer: str | None = None
    lr: float | None = None
    momentum: float | None = None
    weight_decay: float | None = None
    betas: tuple[float, float] | None = None
    eps: float | None = None
    accumulate: int | None = None  # batches whose gradients make one update
    loss_scale: float | str | None = None  # a fixed factor, "dynamic", or 0 for none
    bucket_size: float | None = None  # MiB of gradients that chips exchange at once

    def __post_init__(self) -> None:
        enabled_switches(self.optimize, self.enable, self.disable, self.mimic)
        parse_rules(self.gather_scatter)
        for noun, given, known in (
            ("dtype", self.dtype, DTYPES),
            ("phase", self.phase, PHASES),
            ("weight dtype", self.weight_dtype, WEIGHT_DTYPES),
        ):
            if given is not None and given not in known:
                raise Error(
                    f"There is no {noun} {given!r}.{suggestion(str(given), known)} "
                    f"Use one of {', '.join(known)}."
                )
        self._check_training()
        self._check_cluster()

    @property
    def has_cluster(self) -> bool:
        return self.chips is not None or self.topology is not None

    def _check_cluster(self) -> None:
        chips, algorithm = self.chips, self.algorithm
        if chips is not None and (type(chips) is not int or chips < 1):
            raise Error(f"--chips must be a whole number, 1 or more, not {chips!r}.")
        if algorithm is not None and algorithm not in ALGORITHMS:
            raise Error(
                f"There is no algorithm {algorithm!r}.{suggestion(str(algorithm), ALGORITHMS)} "
                f"Use one of {', '.join(ALGORITHMS)}."
            )
        if not self.has_cluster and (algorithm or self.bucket_size is not None):
            name = "algorithm" if algorithm else "bucket-size"
            raise Error(f"--{name} is for several chips. Add --chips or --topology.")

    def with_cluster_defaults(self) -> "Options":
        """With the chips counted and the topology as plain data, if either is given."""
        from npucc.tools.run.system import Cluster

        cluster = Cluster.of(vars(self))
        return replace(self, **cluster.to_options()) if cluster else self

    def _check_training(self) -> None:
        given = {n: getattr(self, n) for n in TRAINING_SETTINGS if getattr(self, n) is not None}
        optimizer = given.pop("optimizer", "sgd")
        if not self.train and (given or self.optimizer):
            name = next(iter(given), "optimizer").replace("_", "-")
            raise Error(f"--{name} is a setting of training. Add --train, or leave it out.")
        if self.train and self.dtype == "int8":
            raise Error(
                "A model cannot train in int8. Use fp32, or bf16 or fp16 for mixed precision."
            )
        if not isinstance(optimizer, str) or optimizer not in OPTIMIZERS:
            raise Error(
                f"There is no optimizer {optimizer!r}.{suggestion(str(optimizer), OPTIMIZERS)} "
                f"Use one of {', '.join(OPTIMIZERS)}."
            )
        for name, value in given.items():
            if name in _OPTIMIZER_SETTINGS and name not in OPTIMIZERS[optimizer]:
                raise Error(f"The optimizer {optimizer} has no --{name}. Leave it out.")
            check_setting(name, value)

    def with_training_defaults(self) -> "Options":
        """With a value for each setting that the training step has."""
        defaults: dict[str, Any] = {**OPTIMIZERS[self.optimizer or "sgd"], "optimizer": "sgd"}
        if self.dtype == "fp16":
            defaults["loss_scale"] = DYNAMIC
        return replace(self, **{n: v for n, v in defaults.items() if getattr(self, n) is None})

    def to_dict(self) -> dict[str, Any]:
        """The `options` of a report, which gives the seed apart."""
        items = ((name, value) for name, value in asdict(self).items() if name != "seed")
        return {name: list(value) if isinstance(value, tuple) else value for name, value in items}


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
        raise Error(f"--{name.replace('_', '-')} must be {wanted}, not {value!r}.")
