"""From a document to a validated section, with errors that name the key and its place."""

import re
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar, get_args, get_origin

from pydantic import ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from npucc.configs.documents import Document, KeyPath, dotted, given_twice
from npucc.configs.units import Dimension, Section
from npucc.errors import Error, require_version, suggestion

SectionT = TypeVar("SectionT", bound=Section)

_MAX_PROBLEMS_SHOWN = 8
_LIMITS = {
    "ge": "at least",
    "gt": "more than",
    "le": "at most",
    "lt": "less than",
}
_EXPECTED = {
    "int": "a whole number",
    "float": "a number",
    "finite": "a finite number",
    "bool": "true or false",
    "dict": "keys and values",
    "model": "keys and values",
    "list": "a list",
    "tuple": "a list",
}


def validate(schema: type[SectionT], document: Document) -> SectionT:
    """Build a `schema` from the document, or raise an Error that lists what is wrong and where."""
    document = normalise_keys(schema, document)
    try:
        return schema.model_validate(document.data)
    except ValidationError as error:
        problems = [_describe(schema, document, details) for details in error.errors()]
    if (hidden := len(problems) - _MAX_PROBLEMS_SHOWN) > 0:
        problems[-hidden:] = [f"... and {hidden} more."]
    raise Error("\n".join(problems))


def fields(schema: type[Section]) -> dict[str, FieldInfo]:
    """Give the schema's fields by the keys that users type."""
    return {field.alias or name: field for name, field in schema.model_fields.items()}


def leaf_fields(schema: type[Section], path: KeyPath = ()) -> Iterator[tuple[KeyPath, FieldInfo]]:
    """Yield every key that takes a value, in the schema's order."""
    for key, field in fields(schema).items():
        if section := _section(field):
            yield from leaf_fields(section, (*path, key))
        else:
            yield (*path, key), field


def dimension(field: FieldInfo) -> Dimension | None:
    """Give the kind of quantity that a field holds, if it has a unit."""
    return _find((*field.metadata, field.annotation), lambda part: isinstance(part, Dimension))


def limits(field: FieldInfo) -> dict[str, str]:
    """Spell a field's bounds as users type them, under pydantic's names (`ge`, `le`, ...)."""
    return {
        name: _format(getattr(bound, name), field)
        for name in _LIMITS
        for bound in field.metadata
        if getattr(bound, name, None) is not None
    }


def canonical_key(key: object) -> str:
    """Normalise a key, so that case, hyphens and blanks make no difference."""
    return re.sub(r"[-\s]+", "_", str(key).strip().lower())


def normalise_keys(schema: type[Section], document: Document) -> Document:
    """Spell every key as the schema does and nest dotted ones. Refuses unknown or repeated keys."""
    if not isinstance(document.data, Mapping):
        found = "nothing" if document.data is None else reprlib.repr(document.data)
        raise Error(f"{document.source}: expected lines of 'key: value', but found {found}.")
    if version_field := fields(schema).get("format_version"):  # before a newer file's new keys
        for key, version in document.data.items():
            if canonical_key(key) == "format_version":
                require_version(document.source, version, version_field.default)
    normaliser = _Normaliser(schema, document)
    data = normaliser.value(FieldInfo.from_annotation(schema), document.data, (), ())
    return Document(data, document.source, normaliser.places)


class _Normaliser:
    def __init__(self, schema: type[Section], document: Document) -> None:
        self.schema = schema
        self.document = document
        self.places: dict[KeyPath, str] = {}

    def value(self, field: FieldInfo, value: Any, path: KeyPath, typed: KeyPath) -> Any:
        """Put the keys of `value` right. It stands at `path`, which the user spelt `typed`."""
        if isinstance(value, list | tuple):
            for index in range(len(value)):
                self.places[(*path, index)] = self.document.place((*typed, index))
            return [self.value(field, v, (*path, i), (*typed, i)) for i, v in enumerate(value)]
        if not isinstance(value, Mapping) or not _children(field):
            return value
        result: dict[str, Any] = {}
        for key, item in value.items():
            self._insert(result, field, canonical_key(key).split("."), item, path, (*typed, key))
        return result

    def _insert(
        self,
        into: dict[str, Any],
        parent: FieldInfo,
        keys: list[str],
        value: Any,
        path: KeyPath,
        typed: KeyPath,
    ) -> None:
        key, *rest = keys
        at, place = (*path, key), self.document.place(typed)
        field = _children(parent).get(key)
        if field is None:
            raise Error(f"{place}: {self._unknown(path, keys, parent)}")
        nested = bool(rest) or (isinstance(value, Mapping) and bool(_children(field)))
        if key in into and not (nested and isinstance(into[key], dict)):
            raise Error(given_twice(at, place, self.places[at]))
        self.places.setdefault(at, place)
        if not nested:
            into[key] = self.value(field, value, at, typed)
        elif rest:
            self._insert(into.setdefault(key, {}), field, rest, value, at, typed)
        else:
            section = into.setdefault(key, {})
            for inner, item in value.items():
                inner_keys = canonical_key(inner).split(".")
                self._insert(section, field, inner_keys, item, at, (*typed, inner))

    def _unknown(self, path: KeyPath, keys: list[str], parent: FieldInfo) -> str:
        siblings = list(_children(parent))
        everywhere = [leaf for leaf, _ in leaf_fields(self.schema)]
        misplaced = [dotted(leaf) for leaf in everywhere if leaf[-1] == keys[-1]]
        name = dotted((*path, *keys))
        shallowest = min((each.count(".") for each in misplaced), default=0)
        if [each.count(".") for each in misplaced].count(shallowest) == 1:
            misplaced.sort(key=lambda each: each.count("."))
            hint = suggestion(misplaced[0], misplaced)
        elif path:
            hint = suggestion(keys[0], siblings)
        else:
            hint = suggestion(keys[0], siblings) or suggestion(name, map(dotted, everywhere))
        if siblings:
            return f"unknown key '{name}'.{hint or ' The keys here: ' + ', '.join(siblings) + '.'}"
        return f"unknown key '{name}': '{dotted(path)}' takes a value, not keys."


def _section(field: FieldInfo) -> type[Section] | None:
    """Return the section that a field holds. One that a name may stand for is a single value."""
    return None if str in get_args(field.annotation) else _find(field.annotation, _is_section)


def _is_section(part: object) -> bool:
    return get_origin(part) is None and isinstance(part, type) and issubclass(part, Section)


def _find(annotation: Any, wanted: Any) -> Any:
    """Find the first `wanted` part of a type, looking into unions, lists and annotations."""
    if wanted(annotation):
        return annotation
    if get_origin(annotation) is dict:
        return None
    parts = annotation if isinstance(annotation, tuple) else get_args(annotation)
    return next((found for part in parts if (found := _find(part, wanted)) is not None), None)


def _children(field: FieldInfo) -> dict[str, FieldInfo]:
    """Give the keys under a section, or under a dict field that declares them."""
    if section := _section(field):
        return fields(section)
    extra: Any = field.json_schema_extra or {}
    return {key: FieldInfo.from_annotation(float) for key in extra.get("keys", ())}


def _format(bound: float, field: FieldInfo) -> str:
    if unit := dimension(field):
        return unit.format(bound)
    return str(int(bound)) if bound == int(bound) else str(bound)


def _describe(schema: type[Section], document: Document, details: ErrorDetails) -> str:
    field = FieldInfo.from_annotation(schema)
    path: KeyPath = ()
    for part in details["loc"]:
        # A location also names the members of unions, which are not keys.
        if isinstance(part, int) or part in _children(field) or not _children(field):
            path = (*path, part)
            field = _children(field).get(str(part), field)
    key, place, value = dotted(path), document.place(path), details["input"]
    if details["type"] == "missing":
        # Its parent's line may be in a file that this one only extends.
        place = document.place(path) if int in map(type, path) else document.source
        inner = ", ".join(_children(field))
        about = field.description or (inner and f"with {inner}")
        return f"{place}: the key '{key}' is missing. Add it{f' ({about})' if about else ''}."
    if value is None:
        return f"{place}: '{key}' has no value. Give it one."
    if isinstance(value, dict) and details["type"] == "value_error":
        return f"{place}: {key + ': ' if key else ''}{_cause(details, field)}."
    return f"{place}: '{key}' cannot be {reprlib.repr(value)}: {_cause(details, field)}."


def _cause(details: ErrorDetails, field: FieldInfo) -> str:
    context = details.get("ctx", {})
    if details["type"] == "value_error":
        return str(context["error"]).removesuffix(".")
    if details["type"] == "literal_error":
        return f"expected {context['expected']}"
    for name, words in _LIMITS.items():
        if name in context:
            return f"it must be {words} {_format(context[name], field)}"
    if expected := _EXPECTED.get(details["type"].partition("_")[0]):
        return f"expected {expected}"
    return details["msg"][0].lower() + details["msg"][1:]
