"""Which waiting request a replica admits next."""

import math
from collections import deque
from collections.abc import Callable
from itertools import islice

from npucc.tools.run.options import Options
from npucc.tools.run.plugins.extensions import Waiting
from npucc.tools.run.plugins.policies import policy_named
from npucc.tools.studies.serving.options import Serving
from npucc.tools.studies.serving.scheduler import Chooser, Sequence

_MOST_RANKED = 1024  # of the oldest, so that a long queue costs no more for each request


def chooser(serving: Serving, options: Options, now_seconds: Callable[[], float]) -> Chooser | None:
    """Give nothing for a built-in policy, which keeps the queue itself in order."""
    policy = policy_named(serving.scheduling_policy, ("fcfs", "priority"), options.plugin)
    if policy is None:
        return None
    limit_seconds = serving.limits_seconds.get("ttft", math.inf)

    def choose(queue: deque[Sequence]) -> int:
        ranks = [
            policy.rank(
                Waiting(
                    *(str(each.number), now_seconds(), each.sent_seconds),
                    deadline_seconds=each.sent_seconds + limit_seconds,
                    priority=each.request.priority,
                    queued=len(queue),
                    prompt_tokens=each.request.prompt_tokens,
                )
            )
            for each in islice(queue, _MOST_RANKED)
        ]
        return ranks.index(min(ranks))

    return choose
