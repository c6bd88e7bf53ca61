"""Training from Python."""

from collections.abc import Mapping
from typing import Any

import torch

from npucc.compiler.frontend.optimizers import LEARNING_RATE
from npucc.compiler.frontend.user_code import named_tensors
from npucc.configs.load import DEFAULT_PRESET, load_config
from npucc.errors import Error, suggestion
from npucc.tools.api.calls import ConfigSource, as_tuple, example_model
from npucc.tools.run.options import CLUSTER_SETTINGS, TRAINING_SETTINGS, Options, check_setting
from npucc.tools.workloads.capture import capture

_COMPILING = ("dtype", "seed", "weights", "optimize", "gather_scatter")
_SETTINGS = (*TRAINING_SETTINGS, *CLUSTER_SETTINGS, *_COMPILING)


class Trainer:
    """Trains `module`, which returns its loss, on one simulated chip or data-parallel on many.

    The arguments are those of `npucc.compile`. `settings` are `optimizer`, `lr`, `momentum`,
    `weight_decay`, `betas`, `eps`, `accumulate`, `loss_scale`, `dtype`, `seed`, `weights`,
    `optimize`, `gather_scatter`, `chips`, `topology`, `algorithm` and `bucket_size`, as on the
    command line. The example is one batch of one chip. The module changes only in `read_back`.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        example_inputs: tuple[Any, ...],
        config: ConfigSource = DEFAULT_PRESET,
        overrides: Mapping[str, Any] | None = None,
        *,
        example_kwargs: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> None:
        for name in settings:
            if name not in _SETTINGS:
                raise Error(
                    f"Trainer takes no '{name}'.{suggestion(name, _SETTINGS)} Its settings are "
                    f"{', '.join(_SETTINGS)}."
                )
        model, chip = (
            example_model(module, example_inputs, example_kwargs),
            load_config(config, overrides),
        )
        self._module = module
        settings["gather_scatter"] = as_tuple(settings.get("gather_scatter", ()))
        options = Options(train=True, **settings)
        self.program = capture(model, type(module).__name__, options).compile(chip)
        """The step, to time with `npucc.simulate`, to save, or to read and write the state of."""

    def step(self, *inputs: Any, **keyword_inputs: Any) -> float:
        """Execute one step, and return the loss before its update.

        With `accumulate=N`, each tensor has a further first axis, of the N batches. With several
        chips it has one before that, of the chips, and the loss is the mean of theirs.
        """
        return float(self.program.run(*inputs, **keyword_inputs).mean())

    @property
    def lr(self) -> float:
        """The learning rate. Setting it compiles nothing."""
        return float(self.program.read_state([LEARNING_RATE])[LEARNING_RATE])

    @lr.setter
    def lr(self, value: float) -> None:
        check_setting("lr", value)
        self.program.write_state({LEARNING_RATE: torch.tensor(value, dtype=torch.float32)})

    def read_back(self) -> None:
        """Copy the parameters and buffers from the (first) chip into the module."""
        tensors = named_tensors(self._module)
        names = [each.name for each in self.program.binary.manifest.state if each.name in tensors]
        for name, value in self.program.read_state(names).items():
            tensors[name].detach().copy_(value)
