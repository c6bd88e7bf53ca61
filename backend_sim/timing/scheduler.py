"""Which job gets the cores next. A job runs only when it has all of its cores."""

from collections.abc import Sequence
from typing import Any

from npucc.backend_sim.dram.state import NEVER
from npucc.backend_sim.timing.job import TimeSlicing
from npucc.backend_sim.timing.server import Server


def schedule(servers: Sequence[Server], slicing: TimeSlicing, now: int) -> int:
    """Start the jobs that can run, and ask those in their way to stop. Returns when to go on."""
    idle = [server for server in servers if server.turn_began is None]
    next_time = min((each.ready_at for each in idle if each.ready_at > now), default=NEVER)
    ready = [server for server in idle if server.ready_at <= now]
    reserved: set[int] = set()  # for jobs that are ahead in the queue
    for server in sorted(ready, key=lambda server: _rank(server, slicing, now)):
        holders = [s for s in servers if s.turn_began is not None and s.cores & server.cores]
        if not holders and not reserved & server.cores:
            server.take_turn(now)
        reserved |= server.cores
        for holder in holders:
            if (turn_ends := _turn_ends(holder, server, slicing, now)) <= now:
                holder.give_way()
            else:
                next_time = min(next_time, turn_ends)
    return next_time


def _rank(server: Server, slicing: TimeSlicing, now: int) -> tuple[Any, int]:
    if slicing.rank:
        arrival = server.oldest_arrival
        return slicing.rank(server.job, now, arrival, server.arrived(now)), arrival
    match slicing.policy:
        case "first_come":
            return server.oldest_arrival, server.turn_ended
        case "round_robin":
            return max(server.ready_at, server.turn_ended), server.turn_ended
        case "priority":
            return -server.job.priority, server.oldest_arrival


def _turn_ends(holder: Server, rival: Server, slicing: TimeSlicing, now: int) -> int:
    assert holder.turn_began is not None
    if slicing.policy == "round_robin":
        return holder.turn_began + slicing.quantum_cycles
    is_outranked = (
        slicing.policy == "priority"
        and _rank(rival, slicing, now)[0] < _rank(holder, slicing, now)[0]
    )
    return holder.turn_began if is_outranked else NEVER
