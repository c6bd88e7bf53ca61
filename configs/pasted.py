"""What text picks up on its way through terminals, web pages, chats and spreadsheets."""

import re

# A spreadsheet's failed formula, which starts like a comment and is none.
ERROR_CELL = r"#(?i:N/A\b|(?:DIV/0|NAME|NULL|NUM|REF|VALUE|SPILL|CALC)[!?])"

_CHARACTERS = str.maketrans(
    dict.fromkeys("\u00a0\u202f", " ") | dict.fromkeys("\u200b\u200e\u200f\u2060\ufeff")
)
_COLOUR = re.compile(r"\x1b\[[0-9;]{0,20}m")
_FENCE = re.compile(r"^```\w* *$", re.MULTILINE)


def tidy(text: str) -> str:
    """Remove hard blanks, invisible marks, colours and Markdown fences. Lines keep their place."""
    text = text if text.isascii() else text.translate(_CHARACTERS)
    return _FENCE.sub("", _COLOUR.sub("", text))
