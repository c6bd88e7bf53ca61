"""Which values of a config or topology were fitted to measurements, so that reports can say so."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from npucc.configs.units import Section
from npucc.configs.validation import canonical_key, leaf_fields


def _listed(value: Any) -> Any:
    keys = value.replace(",", " ").split() if isinstance(value, str) else value
    return list(map(canonical_key, keys)) if isinstance(keys, list | tuple) else keys


class Fitted(Section):
    """The keys whose values were fitted to measurements, and not taken from a source."""

    keys: Annotated[tuple[str, ...], BeforeValidator(_listed)] = Field(
        (), description="Keys whose values are fitted, which reports name; setting one drops it"
    )
    to: str = Field("measurements", max_length=200, description="What they were fitted to")

    def require_keys_of(self, schema: type[Section]) -> None:
        known = {".".join(map(str, path)) for path, _ in leaf_fields(schema)} if self.keys else ()
        for key in self.keys:
            if key not in known:
                raise ValueError(f"'fitted.keys' names '{key}', which is no key. Remove it")


def drop_changed(data: dict[str, Any], layers: Iterable[Mapping[Any, Any]]) -> None:
    """Unmark each fitted key that a later layer gives anew. A layer holds the paths of its keys."""
    fitted, changed = data.get("fitted"), set[str]()
    for paths in layers:
        changed |= {".".join(map(str, path)) for path in paths}
        if ("fitted", "keys") in paths:
            changed.clear()
    if isinstance(fitted, dict) and isinstance(keys := _listed(fitted.get("keys")), list):
        fitted["keys"] = [key for key in keys if key not in changed]
        if not fitted["keys"]:
            del data["fitted"]
