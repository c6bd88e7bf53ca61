import numpy as np

from npucc.backend_sim.execution.halves import convert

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
