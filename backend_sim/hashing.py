"""A hash that compiled code builds up value by value."""

from npucc.backend_sim.jit import jit_inner

_MULTIPLIER = 0x2545F4914F6CDD1D
_LOW_62_BITS = (1 << 62) - 1


@jit_inner
def mix(signature: int, value: int) -> int:
    """Fold one more value into a hash, which is always above 0."""
    mixed = (int(signature) ^ int(value)) * _MULTIPLIER & _LOW_62_BITS
    return (mixed ^ (mixed >> 29)) + 1
