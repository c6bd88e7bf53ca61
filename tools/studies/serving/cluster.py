"""Replicas behind a router, and the events that move requests through them."""

import heapq
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any

from npucc.tools.studies.serving import scheduler as scheduling
from npucc.tools.studies.serving.measuring import Measurements
from npucc.tools.studies.serving.options import Serving
from npucc.tools.studies.serving.requests import Request
from npucc.tools.studies.serving.scheduler import Scheduled, Scheduler

Active = scheduling.Sequence


@dataclass(eq=False)
class Replica:
    scheduler: Scheduler
    run_step: Callable[[Scheduled], float]  # gives its seconds
    is_awake: bool = False
    link_free_seconds: float = 0.0
    steps: int = 0

    @property
    def load(self) -> int:
        return len(self.scheduler.running) + len(self.scheduler.waiting)


@dataclass(frozen=True)
class CacheLink:
    """What takes a cache from a replica that read the prompt to one that decodes."""

    seconds_per_block: float
    latency_seconds: float


@dataclass
class Cluster:
    """One run. With `prefillers`, those read the prompts, and `replicas` give every token."""

    serving: Serving
    longest_tokens: int
    replicas: Sequence[Replica]
    prefillers: Sequence[Replica] = ()
    link: CacheLink | None = None
    now: float = 0.0
    sent_blocks: int = 0
    _events: list[tuple[float, int, Callable[[], None]]] = field(default_factory=list)
    _order: Any = field(default_factory=count)
    _turns: Any = field(default_factory=lambda: (count(), count()))

    def serve(self, requests: Iterable[Request], measured: Measurements) -> None:
        self._measured, events = measured, self._events
        most = self.serving.max_concurrency or float("inf")
        for number, request in enumerate(requests):
            while events and (events[0][0] < request.arrival_seconds or measured.in_flight >= most):
                self._handle_next()
            self.now = max(self.now, request.arrival_seconds)
            self._send(request, number)
        while events:
            self._handle_next()
        assert not measured.in_flight

    def _handle_next(self) -> None:
        self.now, _, handle = heapq.heappop(self._events)
        handle()

    def _at(self, seconds: float, handle: Callable[..., None], *arguments: Any) -> None:
        event: Callable[[], None] = partial(handle, *arguments)
        heapq.heappush(self._events, (seconds, int(next(self._order)), event))

    def _send(self, request: Request, number: int) -> None:
        prompt, output = request.prompt_tokens, request.output_tokens
        reason = self._why_never(prompt, output)
        self._measured.sent(request, self.now, reason)
        if not reason:
            final = prompt + (1 if self.prefillers else output)
            self._route(Active(request, number, self.now, prompt, final), bool(self.prefillers))

    def _why_never(self, prompt: int, output: int) -> str | None:
        if not (prompt and output):
            return "the trace has it as failed, with no tokens"
        if prompt + output > self.longest_tokens:
            return f"it is longer than --max-model-len, {self.longest_tokens:,}"
        for replica in self.prefillers[:1]:
            if reason := replica.scheduler.why_never(prompt + 1):
                return reason
        return self.replicas[0].scheduler.why_never(prompt + output)

    def _route(
        self, sequence: Active, to_prefill: bool, send: Callable[..., None] | None = None
    ) -> None:
        group, router = self.prefillers if to_prefill else self.replicas, self.serving.router
        if router == "least-loaded":
            replica = min(group, key=lambda each: each.load)
        elif router == "prefix":
            replica = min(group, key=lambda r: (-len(r.scheduler.cached_blocks(sequence)), r.load))
        else:
            replica = group[next(self._turns[to_prefill]) % len(group)]
        if send:
            sequence.source = partial(send, replica)
        replica.scheduler.add(sequence)
        self._wake(replica)

    def _wake(self, replica: Replica) -> None:
        """Plan a step once all that happens at this moment has."""
        if not replica.is_awake:
            replica.is_awake = True
            self._at(self.now, self._begin_step, replica)

    def _begin_step(self, replica: Replica) -> None:
        scheduler, before = replica.scheduler, replica.scheduler.preemptions
        scheduled = scheduler.schedule()
        groups = ([each.scheduler for each in group] for group in (self.replicas, self.prefillers))
        self._measured.observe(self.now, *groups)
        replica.is_awake = bool(scheduled)
        if scheduled:
            replica.steps += 1
            self._at(self.now + replica.run_step(scheduled), self._end_step, replica, scheduled)
        elif scheduler.preemptions > before:
            self._wake(replica)

    def _end_step(self, replica: Replica, scheduled: Scheduled) -> None:
        scheduler = replica.scheduler
        sampled, is_prefill = scheduler.advance(scheduled), replica in self.prefillers
        if not is_prefill:
            self._measured.got_tokens(sampled, self.now)
        for sequence, _ in sampled:
            if sequence.known == sequence.final:
                scheduler.running.remove(sequence)
                if is_prefill:
                    self._hand_over(sequence, replica)
                else:
                    scheduler.pool.release(sequence.blocks)
        replica.is_awake = False
        self._wake(replica)

    def _hand_over(self, done: Active, source: Replica) -> None:
        """Send the request on. The replica that decodes computes its last prompt token again."""
        request, prompt = done.request, done.request.prompt_tokens
        sequence = Active(request, done.number, done.sent_seconds, prompt, prompt)
        sequence.final += request.output_tokens
        self._route(sequence, False, partial(self._transfer, done, source))

    def _transfer(self, done: Active, source: Replica, target: Replica, sequence: Active) -> None:
        assert self.link
        blocks = len(sequence.blocks) - sequence.named
        start = max(self.now, source.link_free_seconds, target.link_free_seconds)
        end = start + blocks * self.link.seconds_per_block
        source.link_free_seconds = target.link_free_seconds = end
        self.sent_blocks += blocks

        def arrive() -> None:
            source.scheduler.pool.release(done.blocks)
            sequence.is_parked, sequence.computed = False, sequence.known - 1
            self._wake(source)
            self._wake(target)

        self._at(end + self.link.latency_seconds, arrive)
