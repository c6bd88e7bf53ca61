"""Reading the `.npz` file that holds a user's graphs."""

from collections.abc import Mapping

import numpy as np

from npucc.errors import Error, suggestion
from npucc.files import PathLike
from npucc.tools.run import archives
from npucc.tools.workloads.graphs.graphs import SPLITS, UNLABELLED, Graphs

FORMAT_VERSION = 1
_MAX_FEATURE_SIZE = 2**20

_REQUIRED = ("format_version", "node_counts", "edge_counts", "senders", "receivers", "labels")
_OPTIONAL = ("nodes", "edges", "node_feature_sizes", "edge_feature_sizes", "split")


def read_graphs(path: PathLike) -> Graphs:
    arrays = archives.open_arrays(path)
    archives.require_version(path, arrays, FORMAT_VERSION, "a file of graphs")
    try:
        return _checked(arrays)
    except Error as error:
        raise Error(f"{path}: {error} docs/guides/graph-networks.md describes the file.") from error


def _checked(arrays: Mapping[str, np.ndarray]) -> Graphs:
    known = (*_REQUIRED, *_OPTIONAL)
    for name in arrays:
        if name not in known:
            raise Error(f"'{name}' is not one of its arrays.{suggestion(name, known)}")
    if missing := [name for name in _REQUIRED if name not in arrays]:
        raise Error(f"it has no array '{missing[0]}'.")
    count = arrays["node_counts"].size
    if not count:
        raise Error("it holds no graph.")
    arrays = {"split": np.zeros(count, np.int64), **arrays}
    node_counts, edge_counts, labels, split = (
        _column(arrays, name, count, "graph", least, most)
        for name, least, most in (
            ("node_counts", 0, 2**31),
            ("edge_counts", 0, 2**31),
            ("labels", UNLABELLED, 1),
            ("split", 0, len(SPLITS) - 1),
        )
    )
    senders, receivers = (
        _ends(arrays, name, node_counts, edge_counts) for name in ("senders", "receivers")
    )
    nodes, node_sizes = _features(arrays, "node", int(node_counts.sum()))
    edges, edge_sizes = _features(arrays, "edge", len(senders))
    return Graphs(
        *(node_counts, edge_counts, nodes, edges, senders, receivers, labels, split),
        *(node_sizes, edge_sizes),
    )


def _whole_numbers(array: np.ndarray, name: str) -> np.ndarray:
    """Convert an array to integers.

    Floats will do if they are whole: labels often come so, and so does an empty list.
    """
    is_whole = array.dtype.kind in "biu" or (
        array.dtype.kind == "f" and np.all(np.isfinite(array) & (np.rint(array) == array))
    )
    if not is_whole or (array.size and np.abs(array.astype(np.float64)).max() > 2**53):
        raise Error(f"'{name}' must hold whole numbers, and these {array.dtype} values are not.")
    return array.astype(np.int64)


def _column(
    arrays: Mapping[str, np.ndarray], name: str, length: int, each: str, least: int, most: int
) -> np.ndarray:
    if arrays[name].shape not in ((length,), (length, 1)):
        raise Error(
            f"'{name}' has the shape {list(arrays[name].shape)}, not [{length}]: one number for "
            f"each {each}."
        )
    values = _whole_numbers(arrays[name], name).ravel()
    if len(bad := np.flatnonzero((values < least) | (values > most))):
        raise Error(f"'{name}' is {values[bad[0]]} for {each} {bad[0]}, outside {least}..{most}.")
    return values


def _ends(
    arrays: Mapping[str, np.ndarray], name: str, node_counts: np.ndarray, edge_counts: np.ndarray
) -> np.ndarray:
    ends = _column(arrays, name, int(edge_counts.sum()), "edge", 0, 2**31)
    owners = np.repeat(np.arange(len(edge_counts)), edge_counts)
    if len(bad := np.flatnonzero(ends >= node_counts[owners])):
        edge, graph = bad[0], owners[bad[0]]
        raise Error(
            f"'{name}' is {ends[edge]} for edge {edge}, but its graph, number {graph}, has "
            f"{node_counts[graph]} node(s). Count each graph's nodes from 0."
        )
    return ends


def _features(
    arrays: Mapping[str, np.ndarray], each: str, count: int
) -> tuple[np.ndarray, tuple[int, ...]]:
    """Read the features of the nodes or of the edges.

    Without features, all are alike: one feature that has one value.
    """
    name, sizes_name = f"{each}s", f"{each}_feature_sizes"
    given = arrays.get(name, np.broadcast_to(0, (count, 1)))
    given = given[:, None] if given.ndim == 1 else given
    if given.ndim != 2 or len(given) != count or not given.shape[1]:
        raise Error(
            f"'{name}' has the shape {list(arrays[name].shape)}, not [{count}, features]: a row "
            f"for each {each}."
        )
    features = _whole_numbers(given, name) if name in arrays else given
    if sizes_name in arrays:
        sizes = _column(arrays, sizes_name, features.shape[1], "feature", 1, _MAX_FEATURE_SIZE)
    else:
        largest = features.max(axis=0, initial=0) if name in arrays else np.zeros(1, np.int64)
        sizes = np.minimum(largest + 1, _MAX_FEATURE_SIZE)
    if name in arrays and len(bad := np.argwhere((features < 0) | (features >= sizes))):
        row, column = bad[0]
        raise Error(
            f"feature {column} of {each} {row} is {features[row, column]}, outside "
            f"0..{sizes[column] - 1}."
        )
    return features, tuple(sizes.tolist())
