"""YAML as people type it, read into plain data that remembers where each value came from."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import count, islice, pairwise
from typing import Any

import yaml

from npucc.configs.pasted import tidy
from npucc.errors import Error
from npucc.files import PathLike, read_text

KeyPath = tuple[str | int, ...]

MAX_FILE_BYTES = 2**20
MAX_DEPTH = 32
MAX_VALUES = 100_000  # or, in a long file, one for every so many characters:
_CHARACTERS_PER_VALUE = 8

_INDENT = re.compile(r"^[ \t]++(?=[^\s#])", re.MULTILINE)
_TAG = "tag:yaml.org,2002:"


@dataclass(frozen=True)
class Document:
    """A tree of dicts and lists, with the place ("chip.yaml, line 3") of each key and item."""

    data: Any
    source: str
    places: Mapping[KeyPath, str] = field(default_factory=dict)
    aliased: frozenset[KeyPath] = frozenset()  # the values that an alias repeats elsewhere

    def part(self, key: str | int) -> "Document":
        """Give what stands under `key`, as a document of its own."""
        places = {at[1:]: place for at, place in self.places.items() if at[0] == key and at[1:]}
        return Document(self.data[key], self.place((key,)), places)

    def place(self, path: KeyPath) -> str:
        """Say where `path` was given or, failing that, its nearest parent."""
        parents = (path[:length] for length in range(len(path), 0, -1))
        return next((self.places[at] for at in parents if at in self.places), self.source)


def dotted(path: KeyPath) -> str:
    """Spell a path of keys, so that `("tenants", 0, "name")` becomes `tenants[0].name`."""
    parts = (f"[{part}]" if isinstance(part, int) else f".{part}" for part in path)
    return "".join(parts).removeprefix(".")


def merge_into(into: dict[str, Any], layer: Mapping[str, Any]) -> None:
    for key, value in layer.items():
        if isinstance(value, dict) and isinstance(into.get(key), dict):
            merge_into(into[key], value)
        else:
            into[key] = value


def read_yaml(
    path: PathLike, *, source: str | None = None, limit_bytes: int = MAX_FILE_BYTES
) -> Document:
    """Read a YAML file as `parse_yaml` does. Messages call it `source`, or else by its path."""
    return parse_yaml(read_text(path, limit_bytes=limit_bytes), source or str(path))


def parse_yaml(text: str, source: str) -> Document:
    """Parse YAML, leaving every scalar but null as text for the schema to convert.

    YAML's own guesses would read `010` as 8, `no` as false and `1:30` as 90.
    """
    text = _expand_tabs(tidy(text), source)
    builder = _Builder(source, max(MAX_VALUES, len(text) // _CHARACTERS_PER_VALUE))
    try:
        filled = list(islice(_documents(text, builder), 2))
    except yaml.MarkedYAMLError as error:
        raise Error(_syntax_message(error, source)) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise Error(f"{source}, line {line}: remove the control character.") from None
    except RecursionError:
        raise Error(f"{source}: nested more than {MAX_DEPTH} levels deep.") from None
    if len(filled) > 1:
        raise Error(f"{builder.place(filled[1])}: a second YAML document begins. Keep only one.")
    data = builder.build(filled[0], ()) if filled else None
    return Document(data, source, builder.places, frozenset(builder.aliased))


def _documents(text: str, builder: "_Builder") -> Iterator[yaml.Node]:
    """Parse the documents that are not empty. Parsing is slow, so it stops at the first limit."""
    nodes = count(1)

    class Loader(yaml.SafeLoader):
        def compose_node(self, parent: Any, index: Any) -> Any:
            builder.require_few(next(nodes) // 2)  # a key is a node too
            return super().compose_node(parent, index)

    return (root for root in yaml.compose_all(text, Loader) if root.tag != _TAG + "null")


def _expand_tabs(text: str, source: str) -> str:
    """Expand tabs, which YAML forbids, wherever the nesting does not depend on their width."""
    indents = {match[0]: match.start() for match in _INDENT.finditer(text)}
    for pair in pairwise(sorted(indents, key=lambda indent: len(indent.expandtabs(8)))):
        widths = ([len(indent.expandtabs(size)) for indent in pair] for size in (2, 4, 8))
        if len({(first > second) - (first < second) for first, second in widths}) > 1:
            tabbed = max(pair, key=lambda indent: indent.count("\t"))
            line = text.count("\n", 0, indents[tabbed]) + 1
            raise Error(f"{source}, line {line}: tabs and blanks are mixed. Indent with blanks.")
    return _INDENT.sub(lambda indent: indent[0].expandtabs(8), text).replace("\t", " ")


def _syntax_message(error: yaml.MarkedYAMLError, source: str) -> str:
    line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
    context = ""
    if error.context and error.context_mark:
        context = f" ({error.context} from line {error.context_mark.line + 1})"
    return (
        f"{source}{line}: not valid YAML: {error.problem}{context}. "
        "Check the indentation, the quotes and that a blank follows each colon."
    )


class _Builder:
    """Expands the node graph within limits, since aliases can make it huge or cyclic."""

    def __init__(self, source: str, most_values: int) -> None:
        self.source, self.most_values = source, most_values
        self.places: dict[KeyPath, str] = {}
        self.first_paths: dict[yaml.Node, KeyPath] = {}
        self.aliased: set[KeyPath] = set()
        self.values = 0

    def place(self, node: yaml.Node) -> str:
        return f"{self.source}, line {node.start_mark.line + 1}"

    def require_few(self, values: int) -> None:
        if values > self.most_values:
            raise Error(
                f"{self.source}: more than {self.most_values:,} values once aliases expand."
            )

    def build(self, node: yaml.Node, path: KeyPath, depth: int = 0) -> Any:
        self.values += 1
        if self.first_paths.setdefault(node, path) != path:
            self.aliased.add(self.first_paths[node])
        if depth > MAX_DEPTH:
            raise Error(f"{self.place(node)}: nested more than {MAX_DEPTH} levels deep.")
        self.require_few(self.values)
        if not re.fullmatch(_TAG + "[a-z]+", node.tag):
            raise Error(f"{self.place(node)}: YAML tags are not supported. Remove '{node.tag}'.")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, path, depth + 1)
        if isinstance(node, yaml.SequenceNode):
            items = list(enumerate(node.value))
            self.places.update({(*path, index): self.place(item) for index, item in items})
            return [self.build(item, (*path, index), depth + 1) for index, item in items]
        return None if node.tag == _TAG + "null" else node.value

    def _mapping(self, node: yaml.MappingNode, path: KeyPath, depth: int) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, value in sorted(node.value, key=lambda pair: pair[0].tag != _TAG + "merge"):
            if not isinstance(key, yaml.ScalarNode):
                raise Error(f"{self.place(key)}: a key must be a plain word.")
            at = (*path, key.value)
            if key.tag == _TAG + "merge":
                bases = value.value if isinstance(value, yaml.SequenceNode) else [value]
                if not all(isinstance(base, yaml.MappingNode) for base in bases):
                    raise Error(f"{self.place(key)}: '<<' must be followed by keys and values.")
                for base in reversed(bases):
                    merged |= self.build(base, path, depth)
            elif key.value in own:
                raise Error(given_twice(at, self.place(key), self.places[at]))
            else:
                self.places[at] = self.place(key)
                own[key.value] = self.build(value, at, depth)
        return merged | own


def parse_json(text: str, source: str) -> Any:
    """Parse JSON. Raises ValueError if it is not JSON, and an Error if it is ambiguous."""

    def mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(result := dict(pairs)) < len(pairs):
            ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
            raise Error(given_twice((key,), source, source))
        return result

    try:
        return json.loads(text, object_pairs_hook=mapping)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def given_twice(path: KeyPath, place: str, first_place: str) -> str:
    """Word the message for a repeated key."""
    first = f" (first in {first_place})" if first_place != place else ""
    return f"{place}: '{dotted(path)}' is given twice{first}. Keep one."
