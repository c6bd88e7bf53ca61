"""The timing rules of one channel's banks and data bus.

Bursts of one bank group must be two burst times apart, so a run fills half of the bus. The bus is
therefore two lanes, and a run holds one of them from its first burst to its last.
"""

from npucc.backend_sim.dram.state import ACTIVATE_WINDOW, NONE, READ, WRITE, Record
from npucc.backend_sim.jit import jit_inner


@jit_inner
def column_ready(device: Record, channel: Record, run: Record) -> int:
    """Return when the run's bank and group would allow its first burst."""
    direction = run["direction"]
    ready = run["ready"]
    if channel["open_row"][run["bank"]] != run["row"]:
        ready = _activate_time(device, channel, run) + device["rcd"][direction]
    return max(ready, channel["group_ready"][2 * run["group"] + direction])


@jit_inner
def _activate_time(device: Record, channel: Record, run: Record) -> int:
    """Find when the run's row can open, which may be while other banks use the bus."""
    seen = max(run["ready"], channel["turned_at"])
    if channel["open_row"][run["bank"]] != NONE:
        seen += device["rp"]
    bank_ready = channel["bank_activate_ready"][run["bank"]]
    group_ready = channel["group_activate_ready"][run["group"]]
    return max(max(seen, bank_ready), max(group_ready, channel["activate_ready"]))


@jit_inner
def activate(device: Record, channel: Record, run: Record) -> None:
    """Open the run's row."""
    time = _activate_time(device, channel, run)
    channel["open_row"][run["bank"]] = run["row"]
    channel["bank_activate_ready"][run["bank"]] = time + device["rc"]
    channel["group_activate_ready"][run["group"]] = time + device["rrd_l"]
    recent = channel["recent_activates"]
    recent[channel["activations"] & (ACTIVATE_WINDOW - 1)] = time
    channel["activations"] += 1
    window_opened = recent[channel["activations"] & (ACTIVATE_WINDOW - 1)]
    channel["activate_ready"] = max(time + device["rrd_s"], window_opened + device["faw"])


@jit_inner
def precharge_before(device: Record, channel: Record, run: Record, deadline: int) -> bool:
    """Close the row that is in the run's way, if that can be done before `deadline`."""
    bank = run["bank"]
    seen = max(run["ready"], channel["turned_at"])
    closed = max(seen + device["rp"], channel["bank_activate_ready"][bank])
    if closed - device["rp"] >= deadline:
        return False
    channel["open_row"][bank] = NONE
    channel["bank_activate_ready"][bank] = closed
    return True


@jit_inner
def transfer(device: Record, channel: Record, run: Record, start: int, bursts: int) -> int:
    """Issue the run's next bursts from `start` on. Returns when the last data has moved."""
    direction, bank, group = run["direction"], run["bank"], 2 * run["group"]
    last = start + (bursts - 1) * device["group_cycles"]
    lane_free = last + device["group_cycles"]
    channel["early_lane_free"] = min(channel["late_lane_free"], lane_free)
    channel["late_lane_free"] = max(channel["late_lane_free"], lane_free)
    channel["bus_free"] = max(start + device["burst_cycles"], channel["early_lane_free"])

    closed = last + device["precharge_cycles"][direction] + device["rp"]
    channel["bank_activate_ready"][bank] = max(channel["bank_activate_ready"][bank], closed)
    channel["group_ready"][group + direction] = lane_free
    turned = channel["direction_ready"]
    if direction == READ:
        turned[WRITE] = max(turned[WRITE], last + device["rtw"])
    else:
        turned[READ] = max(turned[READ], last + device["write_to_read"])
        channel["group_ready"][group + READ] = last + device["write_to_read_in_group"]
    return last + device["data_cycles"][direction]


@jit_inner
def refresh(device: Record, channel: Record, now: int) -> None:
    """Close and refresh every bank. Of the refreshes an idle spell held, only the last matters."""
    due = now - now % device["refi"]
    banks = 1 << (device["group_bits"] + device["bank_bits"])
    start = due + device["rp"]
    for bank in range(banks):
        start = max(start, channel["bank_activate_ready"][bank])
        channel["open_row"][bank] = NONE
    channel["activate_ready"] = start + device["rfc"]
    channel["next_refresh"] = due + device["refi"]
