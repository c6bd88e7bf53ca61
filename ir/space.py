"""The memories that a whole tensor can lie in."""

from enum import Enum


class Space(Enum):
    """A memory that transfers can address.

    Each has its own addresses, from 0 for every job. Binaries store the position: append.
    """

    DRAM = "dram"
    # The scratchpads of all the job's cores, end to end: byte a of core c is at c * size + a.
    SCRATCHPADS = "scratchpads"
    SHARED = "shared"  # the on-chip memory that some chips have beside the cores
    # The same bytes of every core's scratchpad, as one memory. A tensor at address a lies from byte
    # a // cores on in each, in as many equal blocks as there are cores.
    DISTRIBUTED = "distributed"

    __hash__ = object.__hash__  # Enum's own is Python code, and signatures are hashed often


def block_bytes(size_bytes: int, cores: int) -> int:
    """Give what each core holds of a distributed tensor."""
    return -(-size_bytes // cores)
