"""Small changes to a sound input. Most keep its form, so that they get past the first check."""

import re
from dataclasses import fields, is_dataclass, replace
from enum import Enum

NUMBERS = (
    *(0, 1, 2, 3, 7, 13, 64, 255, 256, 4096, -1, -2, -64, 10**6, 10**12),
    *(2**31 - 1, 2**31, 2**32, 2**40, 2**55, -(2**55), 2**56, 2**61, 2**62, 2**63 - 1, -(2**63)),
)
WORDS = (
    *("", " ", "\n", "\t", "\r", "\0", '"', "'", "\\", "#", "//", ";", ",", ":", "=", "-", "."),
    *("(", ")", "[", "]", "{", "}", "<", ">", "%", "@", "*", "&a ", "*a", "<<: ", "!!set ", "|"),
    *("nan", "inf", "1e999", "1e-999", "0x", "9" * 5000, "٣", "²", "é", "\u2028", "\\ud800"),
    *("null", "true", "[]", "{}", "../x", "/dev/null", "~nobody", "x" * 300, "[" * 3000),
)
_TOKEN = re.compile(r"\d+|[^\W\d]\w*|\s+|.", re.DOTALL)
_JSON_VALUES = (None, True, "", "x", [], {}, [[]], 0.5, 1e308, 10**30, {"extends": "edge"})


def mutated_text(text, random):
    for _ in range(random.choice((1, 1, 1, 2, 4))):
        by_line = random.random() < 0.2
        parts = (text.splitlines(keepends=True) if by_line else _TOKEN.findall(text)) or [""]
        at, other = random.randrange(len(parts)), random.randrange(len(parts))
        alike = [n for n, part in enumerate(parts) if part.isidentifier()]
        numbers = [n for n, part in enumerate(parts) if part.isdigit()]
        match random.randrange(10):
            case 0 | 1 | 2 if numbers:
                parts[random.choice(numbers)] = str(random.choice(NUMBERS))
            case 3 | 4 if alike:
                parts[random.choice(alike)] = parts[random.choice(alike)]
            case 5:
                parts[at] = random.choice(WORDS)
            case 6:
                parts.insert(at, random.choice(WORDS))
            case 7:
                del parts[at : at + random.choice((1, 1, 3, len(parts)))]
            case _:
                parts[at:at] = parts[other : other + random.choice((1, 1, 4))]
        text = "".join(parts)
    return text


def mutated_bytes(data, random):
    data = bytearray(data)
    # A zip's structure is at its two ends.
    at = random.choice((random.randrange(len(data)), random.randrange(-min(len(data), 250), 60)))
    at %= len(data)
    match random.randrange(6):
        case 0:
            del data[at : at + random.choice((1, 4, len(data)))]
        case 1:
            data[at:at] = random.randbytes(random.choice((1, 4, 30)))
        case 2:
            data[at : at + 4] = random.choice((b"\xff\xff\xff\xff", b"\xff\xff\xff\x7f", bytes(4)))
        case _:
            data[at] ^= 1 << random.randrange(8)
    return bytes(data)


def mutated_json(value, random):
    if isinstance(value, dict | list) and value and random.random() < 0.93:
        value = value.copy()
        key = random.choice(list(value) if isinstance(value, dict) else range(len(value)))
        if random.random() < 0.08:
            del value[key]
        else:
            value[key] = mutated_json(value[key], random)
        return value
    return random.choice(NUMBERS if type(value) is int and random.random() < 0.8 else _JSON_VALUES)


def mutated_record(value, random):
    """Instructions with one field changed to another value of its type."""
    if is_dataclass(value) and fields(value):
        name = random.choice(fields(value)).name
        return replace(value, **{name: mutated_record(getattr(value, name), random)})
    if isinstance(value, tuple) and value:
        at, is_pair = random.randrange(len(value)), isinstance(value[0], str)
        if not is_pair and random.random() < 0.08:
            return value[:at] + value[at : at + 1] * random.choice((0, 2, 13)) + value[at + 1 :]
        return (*value[:at], mutated_record(value[at], random), *value[at + 1 :])
    if isinstance(value, Enum):
        return random.choice(list(type(value)))
    if isinstance(value, str):
        return random.choice(("r0", "r2", "r255", "r256"))
    return random.choice(NUMBERS) if type(value) is int else value
