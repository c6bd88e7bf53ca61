"""The one exception that users are meant to see."""

from collections.abc import Iterable
from difflib import get_close_matches


class Error(Exception):
    """Something the user can put right. The message says what, where and what to do."""


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence naming the closest choice, with a leading blank; empty if none is close."""
    matches = get_close_matches(word, list(choices), n=1)
    return f" Did you mean '{matches[0]}'?" if matches else ""
