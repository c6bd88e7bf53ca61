"""What a Hugging Face model needs in order to train: labels for its head, and training mode."""

import inspect
import warnings
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from npucc.errors import Error
from npucc.tools.workloads.request import Request
from npucc.tools.workloads.seeding import Input

_FIRST_POSITION = 100  # of the labels among the seeded inputs


def example_labels(module: Any, inputs: Mapping[str, Tensor], request: Request) -> dict[str, Any]:
    """Give the keyword arguments with which the model returns its loss."""
    parameters = inspect.signature(module.forward).parameters
    if "return_loss" in parameters:  # a contrastive loss, between the texts and the images
        return {"return_loss": True}
    examples = {name: each for name, each in _labels(module, inputs).items() if name in parameters}
    if not examples:
        raise Error(
            f"{request.spec} is a {type(module).__name__}, which has no loss that npucc can make "
            "up labels for. Name a model with a language-modelling, classification or "
            "question-answering head; or return a module that gives its loss, and an example, "
            "from FILE.py:FUNCTION."
        )
    is_meta = module.device.type == "meta"
    labels = {
        name: example.meta() if is_meta else example.draw(request.seed, position)
        for position, (name, example) in enumerate(examples.items(), _FIRST_POSITION)
    }
    if getattr(module.config, "problem_type", None) == "multi_label_classification":
        labels["labels"] = (labels["labels"] > 0).float()
    if module.can_generate() and "input_ids" in inputs and "decoder_input_ids" not in inputs:
        labels["labels"] = inputs["input_ids"].clone()  # the model shifts them by one
    return labels


def _labels(module: Any, inputs: Mapping[str, Tensor]) -> dict[str, Input]:
    """Describe the labels of the model's head, which transformers names in the class."""
    config, head = module.config, type(module).__name__.rpartition("For")[2]
    text = inputs.get("decoder_input_ids", inputs.get("input_ids"))
    shape = tuple((next(iter(inputs.values())) if text is None else text).shape)
    batch, classes = shape[0], config.num_labels
    if head.startswith("QuestionAnswering") and text is not None:
        return dict.fromkeys(("start_positions", "end_positions"), Input((batch,), shape[1]))
    if head == "TokenClassification":
        return {"labels": Input(shape, classes)}
    if head == "SemanticSegmentation":
        return {"labels": Input((batch, *shape[-2:]), max(classes, 2))}
    if head == "NextSentencePrediction":
        return {"labels": Input((batch,), 2)}
    if head == "MultipleChoice":
        return {"labels": Input((batch,), shape[1])}
    if head.endswith("Classification") and "Frame" not in head:
        problem = getattr(config, "problem_type", None)
        is_single = problem == "single_label_classification" or (not problem and classes > 1)
        return {"labels": Input((batch,), classes) if is_single else Input((batch, classes))}
    if text is not None and module.get_output_embeddings() is not None:
        words = Input(shape, module.get_output_embeddings().weight.shape[0])
        pairs = dict.fromkeys(("next_sentence_label", "sentence_order_label"), Input((batch,), 2))
        return {"labels": words, **pairs}
    return {}


def start_training(module: Any, request: Request) -> None:
    """Put the model in training mode, but for the stacks that would draw which layers to run."""
    module.train()
    stacks = [each for each in module.modules() if hasattr(each, "layerdrop")]
    for stack in stacks:
        stack.training = False
    if stacks and module.device.type == "meta":  # once, as the model is built first without values
        warnings.warn(
            f"{request.spec} trains every layer in every step: LayerDrop is off, and so is the "
            "dropout of its embeddings.",
            stacklevel=2,
        )
