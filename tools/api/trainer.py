"""Training from Python."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from npucc.compiler.frontend.optimizers import LEARNING_RATE
from npucc.compiler.frontend.state.snapshot import Snapshot
from npucc.configs.load import DEFAULT_PRESET
from npucc.errors import Error
from npucc.tools.api.calls import ConfigSource, compile_model, example_model
from npucc.tools.api.keywords import takes_options
from npucc.tools.run.options import BUILD_OPTIONS, Options, check_setting, option_names
from npucc.tools.workloads.request import Objective


class Trainer:
    """Trains `module` on one simulated chip or on many.

    The module returns its loss, unless `loss(output, *labels)` is given; `step` then takes the
    labels after the inputs.
    The arguments are those of `npucc.compile`, with the command line's options of training and of
    several chips. The example is one batch of one chip. The module changes only in `read_back`.
    """

    @takes_options(option_names(Options, without=(*BUILD_OPTIONS, "train")))
    def __init__(
        self,
        module: torch.nn.Module,
        example_inputs: tuple[Any, ...],
        config: ConfigSource = DEFAULT_PRESET,
        overrides: Mapping[str, Any] | None = None,
        *,
        example_kwargs: Mapping[str, Any] | None = None,
        loss: Callable[..., torch.Tensor] | None = None,
        example_labels: tuple[torch.Tensor, ...] = (),
        **settings: Any,
    ) -> None:
        self._module, model = module, example_model(module, example_inputs, example_kwargs)
        if not isinstance(example_labels, tuple | list) or not (
            callable(loss) or not (loss or example_labels)
        ):
            raise Error(
                "Give loss as a function of the output and labels, and example_labels as a tuple."
            )
        if loss:
            objective = Objective(lambda _, *given: loss(*given), tuple(example_labels))
            model = replace(model, objective=objective)
        self.program = compile_model(model, config, overrides, Options(train=True, **settings))
        """The step, to time with `npucc.simulate`, to save, or to read and write the state of."""

    def step(self, *inputs: Any, **keyword_inputs: Any) -> float:
        """Execute one step, and return the loss before its update.

        With `accumulate=N`, each tensor has a further first axis, of the N batches. With several
        data-parallel ranks it has one before that, of the ranks, and the loss is their mean.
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
        """Copy the parameters and other state from the (first) chip into the module."""
        snapshot = Snapshot(self._module, follows_code=False)
        tensors = snapshot.tensors
        names = [each.name for each in self.program.binary.manifest.state if each.name in tensors]
        holders = Counter(id(tensors[name]) for name in names)
        for name, value in self.program.read_state(names).items():
            if holders[id(tensors[name])] > 1:  # they began as one tensor, and have parted
                snapshot.put(name, value)
            else:
                tensors[name].detach().copy_(value)
