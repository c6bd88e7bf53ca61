"""From a byte address to its channel, bank and row."""

from npucc.backend_sim.dram.state import Record
from npucc.backend_sim.jit import jit_inner

_GOLDEN_RATIO_32 = 0x9E3779B1
_LOW_31_BITS = (1 << 31) - 1


@jit_inner
def locate(device: Record, address: int) -> tuple[int, int, int, int]:
    """Return the channel, bank group, bank (numbered across the channel) and row of an address."""
    line = address >> device["interleave_shift"]
    channel_shift = device["channel_shift"]
    stripe, channel = _split_channel(device, line >> channel_shift)
    local = (stripe << channel_shift) | _low_bits(line, channel_shift)
    row = local >> device["row_shift"]
    group = _low_bits(local >> device["group_shift"], device["group_bits"])
    in_group = _low_bits(local >> device["bank_shift"], device["bank_bits"])
    bank = (in_group << device["group_bits"]) | group
    if device["hash_banks"]:
        bank ^= _scatter(row, device["group_bits"] + device["bank_bits"])
        # A tile that steps through one row's columns should change group too.
        above_group = _low_bits(local, device["row_shift"]) >> device["group_shift"]
        bank ^= _scatter(above_group >> device["group_bits"], device["group_bits"])
    return channel, _low_bits(bank, device["group_bits"]), bank, row


@jit_inner
def _split_channel(device: Record, index: int) -> tuple[int, int]:
    """Return which stripe across the channels an index falls in, and on which channel."""
    channels, bits = device["channels"], device["channel_bits"]
    is_power_of_two = channels == 1 << bits
    stripe = index >> bits if is_power_of_two else index // channels
    channel = index - stripe * channels
    if device["hash_channels"]:
        channel += _fold(stripe, bits)
        while channel >= channels:
            channel -= channels
    return stripe, channel


@jit_inner
def _fold(value: int, bits: int) -> int:
    """XOR a value's low 8 digits of `bits` bits, so any power-of-two step visits every sum."""
    value ^= value >> (4 * bits)
    value ^= value >> (2 * bits)
    value ^= value >> bits
    return _low_bits(value, bits)


@jit_inner
def _scatter(value: int, bits: int) -> int:
    """Hash by multiplying. A second fold would give one channel's rows the same few banks."""
    mixed = _low_bits((value & _LOW_31_BITS) * _GOLDEN_RATIO_32, 32)
    return mixed >> (32 - bits)


@jit_inner
def _low_bits(value: int, bits: int) -> int:
    return value & ((1 << bits) - 1)
