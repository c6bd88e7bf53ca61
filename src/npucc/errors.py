"""The one exception that users are meant to see."""

from collections.abc import Iterable
from difflib import get_close_matches


class Error(Exception):
    """An error that the user can put right. The message says what, where and what to do."""


def suggestion(word: str, choices: Iterable[str]) -> str:
    """Return a sentence naming the closest choice, with a leading blank; empty if none is close."""
    matches = get_close_matches(word, list(choices), n=1)
    return f" Did you mean '{matches[0]}'?" if matches else ""


def version_fault(version: object, newest: int) -> str | None:
    """Say why a stored format of this version cannot be read, or return None if it can."""
    if str(version) in map(str, range(1, newest + 1)):
        return None
    advice = "Upgrade npucc" if str(version).isdigit() and str(version) != "0" else "Correct it"
    return f"has format version {version}, and this npucc reads up to {newest}. {advice}"


def require_version(where: object, version: object, newest: int) -> None:
    if fault := version_fault(version, newest):
        raise Error(f"{where} {fault}.")
