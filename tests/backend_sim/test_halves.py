import numpy as np

from npucc.backend_sim.execution.halves import convert, store
from npucc.ir.scalar import OPERATIONS

HALVES = np.arange(2**16, dtype=np.uint16).view(np.float16)


def assert_as_numpy(array, dtype):
    with np.errstate(all="ignore"):
        got, wanted = convert(array, np.dtype(dtype)), array.astype(dtype)
    np.testing.assert_array_equal(got, wanted, strict=True)
    np.testing.assert_array_equal(np.signbit(got), np.signbit(wanted))


def test_every_half_widens_as_in_numpy_in_any_layout():
    assert_as_numpy(HALVES, np.float32)
    assert_as_numpy(HALVES.reshape(16, 64, 64).transpose(1, 2, 0)[::-1, 3:50:2], np.float32)


def test_ties_and_their_neighbours_round_as_in_numpy():
    with np.errstate(all="ignore"):
        exact = HALVES.astype(np.float32)
        ties = np.append((exact[1:] + exact[:-1]) / 2, np.float32([65520, -65520, 3e38, 1e-44]))
        near = [np.nextafter(ties, np.float32(end)) for end in (-np.inf, np.inf)]
    anything = np.random.default_rng(0).integers(2**32, size=10**5, dtype=np.uint32)
    assert_as_numpy(np.concatenate([exact, ties, *near, anything.view(np.float32)]), np.float16)


def test_broadcast_and_unaligned_arrays_convert_as_in_numpy():
    assert_as_numpy(np.broadcast_to(HALVES[:600], (3, 600)).T, np.float32)
    assert_as_numpy(HALVES.reshape(256, 256).T, np.float32)
    assert_as_numpy(HALVES.view(np.uint8)[1:-1].view(np.float16), np.float32)


def test_a_store_may_be_strided_or_overlap_its_source():
    singles = np.linspace(-9, 9, 1200, dtype=np.float32).reshape(30, 40)
    want = singles.astype(np.float16)
    overlapping = singles.reshape(-1).view(np.float16)[600:1800].reshape(30, 40)
    for target in (np.empty_like(want), np.empty((40, 30), np.float16).T, overlapping):
        store(target, singles)
        np.testing.assert_array_equal(target, want)


def test_large_selections_keep_every_bit():
    generator = np.random.default_rng(0)
    chosen = generator.integers(2**32, size=(2, 60, 50), dtype=np.uint32).view(np.float32)
    mask = generator.random((60, 50)) < 0.5
    for pair in ((chosen[0], np.asarray(np.float32(-0.0))), (chosen[0, :1], chosen[:, :, ::-1])):
        got = OPERATIONS["select"].function(mask, *pair)
        np.testing.assert_array_equal(got.view(np.uint32), np.where(mask, *pair).view(np.uint32))
