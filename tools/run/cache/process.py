"""Whether users' Python has run in this process. It can patch a library, and no key could tell."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

_is_command = _has_run_users_code = False


@contextmanager
def running_a_command() -> Iterator[None]:
    """Note that the block is a command, before which nothing of the user's has run."""
    global _is_command, _has_run_users_code
    _is_command, _has_run_users_code = True, False
    try:
        yield
    finally:
        _is_command = False


def note_users_code() -> None:
    global _has_run_users_code
    _has_run_users_code = True


def is_pristine() -> bool:
    """Say whether the libraries are as installed. A script must import torch to change it."""
    return not _has_run_users_code and (_is_command or "torch" not in sys.modules)
