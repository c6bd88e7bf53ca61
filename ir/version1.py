"""Converts binaries and assembly of format version 1. Nothing else knows that version.

Version 1 left the mesh, the work and the argument's range to be inferred from the options that it
recorded. So this is the one place where those options are interpreted.
"""

from collections.abc import Mapping
from typing import Any

from npucc.configs.topology import load_topology
from npucc.ir import isa, scalar
from npucc.ir.manifest import FORMAT_VERSION, Layer, Manifest, Tensor

# Records had no count of their fields before them.
FIELD_COUNTS: Mapping[type, int] = {
    isa.Load: 6,
    isa.Store: 6,
    isa.Matmul: 7,
    isa.Vector: 8,
    isa.Set: 4,
    isa.Loop: 4,
    isa.End: 0,
    isa.Call: 1,
    isa.Return: 0,
    isa.Signal: 2,
    isa.Wait: 3,
    isa.Barrier: 0,
    isa.Layer: 1,
    isa.Collective: 5,
    isa.Await: 1,
    isa.Axis: 4,
    isa.Operand: 4,
    isa.Gather: 3,
    isa.Ramp: 2,
    scalar.Body: 2,
    scalar.Step: 4,
}
EXAMPLES_FOLDER = "steering"
_FIELD_NAMES: Mapping[type, tuple[str, ...]] = {
    Tensor: ("name", "dtype", "shape", "strides", "address", "updates", "argument"),
    Layer: (
        *("name", "operators", "source", "phase", "schedule", "array_steps", "least_dram_bytes"),
        *("steers_addresses", "tensors"),
    ),
    Manifest: (
        *("npucc_version", "origin", "state_parts", "input_nesting", "output_nesting"),
        *("constant_bytes", "dram_bytes", "scratchpad_bytes", "shared_bytes"),
    ),
}


def field_names(record: type, current: list[str]) -> list[str]:
    """Give the fields that assembly could state for a record, in the order that they had."""
    return list(_FIELD_NAMES.get(record, current))


def upgrade_manifest(old: Mapping[str, Any]) -> dict[str, Any]:
    """Convert the plain data of a manifest to version 2. The result is still to be validated."""
    try:
        return _upgraded(old)
    except (AttributeError, LookupError, TypeError) as error:
        raise ValueError("its manifest has a field of the wrong type") from error


def _upgraded(old: Mapping[str, Any]) -> dict[str, Any]:
    new = {**old, "format_version": FORMAT_VERSION}
    options, state_parts = old.get("origin", {}).get("options", {}), new.pop("state_parts", 0)
    if "layers" in old:
        new["layers"] = list(map(upgrade_layer, old["layers"]))
    mesh = _mesh(options, state_parts)
    for role in ("inputs", "outputs", "state"):
        new[role] = [
            {key: value for key, value in tensor.items() if key != "argument"}
            | _sharding(tensor, role, mesh, state_parts)
            for tensor in old.get(role, ())
        ]
    context = options.get("context")
    limit = {"most": context - 1} if isinstance(context, int) else {}
    carriers = [each for each in old.get("inputs", ()) if each.get("argument") is not None]
    return new | {
        "arguments": [{"name": t["name"], "default": t["argument"]} | limit for t in carriers[:1]],
        "mesh": mesh,
        "work": _work(options),
        "casts_inputs": bool(options.get("dtype")),
    }


def upgrade_layer(old: Mapping[str, Any]) -> dict[str, Any]:
    return {("affects_addresses" if k == "steers_addresses" else k): v for k, v in old.items()}


def _mesh(options: Mapping[str, Any], state_parts: int) -> dict[str, Any]:
    chips, source = options.get("chips"), options.get("topology")
    if state_parts and not (isinstance(chips, int) and chips >= state_parts):
        raise ValueError("its state has more parts than it has chips")
    if chips is None and source is None:
        return {}
    topology = None if source is None else load_topology(source)
    size = topology.all_chips if topology and chips is None else chips
    return {
        "axes": [{"name": "dp" if options.get("train") else "tp", "size": size}],
        "topology": topology and topology.to_dict(),
        "algorithm": options.get("algorithm") or "ring",
        "has_weights_by_rank": bool(state_parts),
    }


def _sharding(
    tensor: Mapping[str, Any], role: str, mesh: Mapping[str, Any], state_parts: int
) -> dict[str, Any]:
    if state_parts and (role == "state" or tensor.get("updates")):
        return {"sharding": [{"mesh_axis": "tp", "axis": 1, "parts": state_parts}]}
    if any(axis["name"] == "dp" and axis["size"] > 1 for axis in mesh.get("axes", ())):
        is_seed = role == "state" and tensor["name"] == "random.seed"
        return {"sharding": [{"mesh_axis": "dp", "adds_position": is_seed}]}
    return {}


def _work(options: Mapping[str, Any]) -> dict[str, Any]:
    work = {key: options.get(key) for key in ("batch", "seq", "phase", "context")}
    work["passes"] = options.get("accumulate") or 1
    return work | ({"seq": 1} if work["phase"] == "decode" else {})
