"""Executing every step with the weights, and judging the tokens by transformers."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from npucc.backend_sim.launch import Launch
from npucc.tools.studies.serving.requests import Request
from npucc.tools.studies.serving.scheduler import Scheduled
from npucc.tools.studies.serving.steps import StepBinary
from npucc.tools.workloads.paging import Piece

# A token whose logit is this close to the greatest, as a share of the logits' range, is a near-tie.
_NEAR_TIE = {4: 1e-4, 2: 3e-2}


class TokenCheck:
    """Gives each request a seeded prompt that shares what its labels say, and decodes greedily."""

    def __init__(self, step: StepBinary, seed: int) -> None:
        reference: Any = step.workload.reference
        self._step, self._module, self._seed = step, reference.module, seed
        self._vocabulary = self._module.model.get_input_embeddings().num_embeddings
        self._blocks: dict[Any, np.ndarray] = {}
        self.tokens: dict[int, list[int]] = {}  # prompt and output, by the request's number
        self._prompt_lengths: dict[int, int] = {}

    def _prompt(self, request: Request, number: int) -> list[int]:
        def drawn(*key: int, count: int) -> list[int]:
            random = np.random.default_rng([self._seed, *key])
            return random.integers(self._vocabulary, size=count).tolist()

        shared = [
            token
            for label in request.labels
            for token in drawn(0, *repr(label).encode(), count=request.tokens_per_label)
        ]
        self._prompt_lengths[number] = length = request.prompt_tokens
        return [*shared, *drawn(1, number, count=length)][:length]

    def execute(self, program: Any, scheduled: Scheduled, pieces: Sequence[Piece]) -> Launch:
        """Run a step on a replica's program, and give the launch that times that very run."""
        paging, sequences = self._step.paging, [sequence for sequence, _ in scheduled]
        for each in sequences:
            if each.number not in self.tokens:
                self.tokens[each.number] = self._prompt(each.request, each.number)
        order = [
            (self.tokens[sequences[n].number], pieces[n]) for n in paging.decodes_first(pieces)
        ]
        ids = [token for own, (first, count, _) in order for token in own[first : first + count]]
        *by_token, tables = paging.inputs(self._step.windows, pieces, [s.blocks for s in sequences])
        execution = program.execute([np.array(ids), *by_token, *tables.values()])
        sampling = (own for own, (_, _, picked) in order if picked)
        for own, logits in zip(sampling, execution.outputs[0], strict=False):
            own.append(int(logits.astype(np.float32).argmax()))
        return execution.launch

    def verdict(self) -> dict[str, Any]:
        """Let transformers read each whole sequence, and see that it would go on alike."""
        import torch

        counts = {"tokens": 0, "near_ties": 0, "wrong": 0}
        problem = None
        for number, tokens in self.tokens.items():
            length = self._prompt_lengths[number]
            logits = self._module.own_logits(torch.tensor(tokens[:-1]))[length - 1 :]
            near_tie, logits = _NEAR_TIE[logits.itemsize], logits.float()
            ours = logits.gather(1, torch.tensor(tokens[length:]).unsqueeze(1)).squeeze(1)
            margins = (logits.amax(1) - ours) / (logits.amax(1) - logits.amin(1))
            is_wrong = ~(margins <= near_tie)
            if is_wrong.any() and not problem:
                place = int(is_wrong.nonzero()[0])
                problem = (
                    f"token {place} of request {number} is {tokens[length + place]}, and "
                    f"transformers gives {int(logits[place].argmax())}"
                )
            counts["tokens"] += len(ours)
            counts["wrong"] += int(is_wrong.sum())
            counts["near_ties"] += int(((margins > 0) & ~is_wrong).sum())
        passed = not counts["wrong"] if counts["tokens"] else None
        verdict = {True: "passed", False: "failed", None: "inconclusive"}[passed]
        return {"verdict": verdict, "passed": passed, **counts, "problem": problem}
