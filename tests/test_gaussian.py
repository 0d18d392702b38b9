"""The fast generator against published vectors and against the normal distribution."""

import numpy as np
import pytest
from helpers import numpy, only_on
from keras import ops
from scipy import stats

from keras_vanish import _backend
from keras_vanish._backend import gaussian


class NumpyLike:
    left_shift, right_shift, log, sqrt = np.left_shift, np.right_shift, np.log, np.sqrt
    astype = staticmethod(lambda x, dtype: x.astype(dtype))


def words(*values):
    return tuple(np.array([value], "uint32") for value in values)


def draw(size, key=(1, 2), step=3):
    arguments = (
        ops.convert_to_tensor(v, t) for v, t in ((1, "float32"), (key, "int32"), (step, "int32"))
    )
    return numpy(_backend.add_noise([ops.zeros(size)], [(size,)], *arguments)[0])


# The known-answer tests of Random123 (Salmon et al. 2011) for threefry2x32 with 20 rounds.
@pytest.mark.parametrize(
    ("counter", "key", "expected"),
    [
        ((0, 0), (0, 0), (0x6B200159, 0x99BA4EFE)),
        ((0xFFFFFFFF,) * 2, (0xFFFFFFFF,) * 2, (0x1CB996FC, 0xBB002BE7)),
        ((0x243F6A88, 0x85A308D3), (0x13198A2E, 0x03707344), (0xC4923A9C, 0x483DF7A0)),
    ],
)
def test_threefry_matches_the_published_vectors(counter, key, expected):
    assert tuple(w[0] for w in gaussian.threefry(np, words(*key), words(*counter))) == expected


def test_box_muller_matches_the_exact_formula_out_to_the_last_bit_pattern():
    radius, angle = np.random.default_rng(0).integers(2**32, size=(2, 10_000), dtype="uint32")
    radius[:3], angle[:3] = (0, 0, 2**32 - 1), (0, 2**32 - 1, 0)
    u, v = (((bits >> 1) + 0.5) / 2**31 for bits in (radius, angle))
    found = gaussian.box_muller(NumpyLike, radius, angle)
    np.testing.assert_allclose(
        found, np.sqrt(-2 * np.log(u)) * np.sin(np.pi * (v - 0.5)), atol=3e-5
    )
    assert found[1] == pytest.approx(6.66, abs=0.01)


@only_on("jax", "tensorflow")
def test_the_compiled_stream_is_that_generator():
    counters = (np.arange(200_001, dtype="uint32"), *words(3))
    expected = gaussian.box_muller(NumpyLike, *gaussian.threefry(np, words(1, 2), counters))
    np.testing.assert_allclose(draw(200_001), expected, atol=1e-4)


def test_large_draws_are_normal_with_the_right_tails():
    z = np.concatenate([draw(2_000_000, step=step) for step in range(5)])
    assert stats.kstest(z[:500_000], "norm").pvalue > 1e-3
    assert z.astype("float64").var() == pytest.approx(1, abs=2e-3)
    for limit in (2, 3, 4, 4.5):
        for count in ((z > limit).sum(), (z < -limit).sum()):
            expected = len(z) * stats.norm.sf(limit)
            assert abs(count - expected) < 4 * np.sqrt(expected)
    for lag in (1, 2, 1024, 2_000_000):
        for power in (1, 2):
            assert abs(np.corrcoef(z[lag:] ** power, z[:-lag] ** power)[0, 1]) < 1.5e-3
