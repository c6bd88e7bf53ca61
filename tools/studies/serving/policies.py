"""Which waiting request a replica admits next."""

from collections.abc import Callable

from npucc.errors import Error
from npucc.tools.studies.serving.options import Serving
from npucc.tools.studies.serving.scheduler import Chooser

_BUILT_IN = ("fcfs", "priority")


def chooser(serving: Serving, now_seconds: Callable[[], float]) -> Chooser | None:
    """Give nothing for a built-in policy, which keeps the queue itself in order."""
    if serving.scheduling_policy in _BUILT_IN:
        return None
    raise Error(f"There is no policy {serving.scheduling_policy!r}. Use {' or '.join(_BUILT_IN)}.")
