"""What goes into a replica's next step, by the rules of vLLM's V1 scheduler.

A sequence has known tokens, its prompt and its output so far, and computed ones. Prefill and decode
both close that gap, and a step that closes it samples a token.
"""

import random
from bisect import insort
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from npucc.tools.studies.serving.blocks import BlockPool
from npucc.tools.studies.serving.options import Scheduling
from npucc.tools.studies.serving.requests import Request


@dataclass(slots=True, eq=False)
class Sequence:
    """A request on a replica."""

    request: Request
    number: int
    sent_seconds: float
    known: int
    final: int  # known tokens at which it is finished
    computed: int = 0
    drafts: int = 0
    blocks: list[int] = field(default_factory=list)
    named: int = 0  # leading blocks that have their names
    is_parked: bool = False  # it waits for its cache from another replica
    source: "Callable[[Sequence], None] | None" = None  # which this tells to send it
    first_seconds: float = 0.0
    last_seconds: float = -1.0  # of its latest token


Scheduled = list[tuple[Sequence, int]]  # each with its tokens in the step
Chooser = Callable[[deque[Sequence]], int]  # gives the place in the queue of the one to admit


def _urgency(sequence: Sequence) -> tuple[int, int]:
    return sequence.request.priority, sequence.number


class Scheduler:
    def __init__(self, rules: Scheduling, blocks: int, seed: int, choose: Chooser | None = None):
        self.pool, self._rules, self._choose = BlockPool(blocks), rules, choose
        self.running: list[Sequence] = []
        self.waiting: deque[Sequence] = deque()
        self.preemptions = self.queried_tokens = self.hit_tokens = 0
        self._random = random.Random(seed)
        self._by_priority = rules.scheduling_policy == "priority"

    def why_never(self, total_tokens: int) -> str | None:
        """Say why a sequence could not reach this length even alone."""
        rules = self._rules
        tokens = total_tokens - 1 + rules.num_speculative_tokens
        if tokens > self.pool.size * rules.block_size:
            return (
                f"it needs more than the {self.pool.size * rules.block_size:,} tokens of the cache"
            )
        if not rules.enable_chunked_prefill and tokens > rules.max_num_batched_tokens:
            return "without chunked prefill it needs more than --max-num-batched-tokens"
        return None

    def add(self, sequence: Sequence) -> None:
        if self._by_priority:
            insort(self.waiting, sequence, key=_urgency)
        else:
            self.waiting.append(sequence)

    def schedule(self) -> Scheduled:
        rules, pool, running = self._rules, self.pool, self.running
        size, budget, before = rules.block_size, rules.max_num_batched_tokens, self.preemptions
        longest = rules.long_prefill_token_threshold or budget
        scheduled: Scheduled = []
        for sequence in running:  # preemption shortens the list from its end
            if sequence.is_parked:
                continue
            count = min(sequence.known + sequence.drafts - sequence.computed, budget, longest)
            if not count:
                break
            end = sequence.computed + count
            if (needed := -(-end // size) - len(sequence.blocks)) > 0:
                if not self._make_room(needed, sequence):
                    break
                sequence.blocks += pool.take(needed)
            if end // size > sequence.named:
                self._name_blocks(sequence, end)
            scheduled.append((sequence, count))
            budget -= count
        if self.preemptions == before:
            while self.waiting and budget and len(running) < rules.max_num_seqs:
                place = self._choose(self.waiting) if self._choose else 0
                sequence = self.waiting[place]
                if (admitted := self._admit(sequence, min(budget, longest))) is None:
                    break
                del self.waiting[place]
                scheduled += [(sequence, admitted)] * bool(admitted)
                budget -= admitted
        return scheduled

    def _make_room(self, needed: int, sequence: Sequence) -> bool:
        """Preempt the last running sequences. Gives False if that reaches `sequence` itself."""
        while needed > self.pool.free_count:
            victim = next(each for each in reversed(self.running) if not each.is_parked)
            self.running.remove(victim)
            self.pool.release(victim.blocks)
            victim.blocks, victim.computed, victim.named, victim.drafts = [], 0, 0, 0
            self.preemptions += 1
            self.add(victim) if self._by_priority else self.waiting.appendleft(victim)
            if victim is sequence:
                return False
        return True

    def _admit(self, sequence: Sequence, most: int) -> int | None:
        """Start a waiting sequence and give its tokens in this step, or None if it has no room."""
        rules, pool, size = self._rules, self.pool, self._rules.block_size
        hits = self.cached_blocks(sequence)
        computed = len(hits) * size
        count = (
            sequence.known - computed if sequence.source else min(sequence.known - computed, most)
        )
        if not rules.enable_chunked_prefill and computed + count < sequence.known:
            return None
        needed = -(-(computed + count) // size) - len(hits)
        whole = -(-sequence.known // size) - len(hits)
        reserved = whole if rules.scheduler_reserve_full_isl else needed
        if reserved + pool.count_free(hits) > pool.free_count:
            return None
        pool.share(hits)
        sequence.blocks, sequence.computed = hits + pool.take(needed), computed
        sequence.named = len(hits)
        insort(self.running, sequence, key=_urgency if self._by_priority else lambda _: 0)
        if source := sequence.source:
            sequence.is_parked, sequence.source = True, None
            source(sequence)
            return 0
        if sequence.last_seconds < 0:
            self.queried_tokens += sequence.known
            self.hit_tokens += computed
        self._name_blocks(sequence, computed + count)
        return count

    def cached_blocks(self, sequence: Sequence) -> list[int]:
        """Find the blocks that the sequence need not compute. None has its last token."""
        count = (sequence.known - 1) // self._rules.block_size
        return self.pool.longest_run(self._name(sequence, number) for number in range(count))

    def _name(self, sequence: Sequence, number: int) -> Hashable:
        request, end = sequence.request, (number + 1) * self._rules.block_size
        if request.labels and end <= request.labelled_tokens:
            return request.labels[(end - 1) // request.tokens_per_label], -1 - number
        return sequence.number, number

    def _name_blocks(self, sequence: Sequence, end: int) -> None:
        full = min(end, sequence.known) // self._rules.block_size
        if self._rules.enable_prefix_caching:
            for number in range(sequence.named, full):
                self.pool.name(sequence.blocks[number], self._name(sequence, number))
        sequence.named = full

    def advance(self, scheduled: Scheduled) -> list[tuple[Sequence, int]]:
        """Take in a finished step. Gives the sequences that got tokens, with how many."""
        drafts, sampled = self._rules.num_speculative_tokens, []
        for sequence, count in scheduled:
            sequence.computed += count
            if (checked := sequence.computed - sequence.known) >= 0:
                new = 1
                while new <= checked and self._random.random() < (self._rules.acceptance_rate or 0):
                    new += 1
                new = min(new, sequence.final - sequence.known)
                sequence.known += new
                sequence.computed, sequence.drafts = sequence.known - 1, drafts
                sampled.append((sequence, new))
        return sampled
