import runpy
import shutil
from pathlib import Path

import numba
import numpy as np
import pytest

from normlab.kernels import compiling, simd
from normlab.kernels.compiling import kernel
from normlab.kernels.matrices import matmul, padded, transpose


@pytest.mark.kernels
@pytest.mark.parametrize("seed", range(20))
def test_transpose_matches_numpy(seed):
    rng = np.random.default_rng(seed)
    m, n = rng.integers(1, 40, 2)
    x, out = padded(m + 1, n)[:m, :n], padded(n + 1, m + 1)
    x[:] = rng.standard_normal((m, n))
    transpose(x, out)
    assert (out[:n, :m] == x.T).all() and np.count_nonzero(out) == m * n


@pytest.mark.kernels
@pytest.mark.parametrize("seed", range(20))
def test_matmul_matches_numpy(seed):
    rng = np.random.default_rng(seed)
    m, k, n = rng.integers(2, 70, 3)
    a = rng.standard_normal((2 * m, 2 * k), dtype=np.float32)[::2, ::2]
    b, out = padded(k, n), padded(m + 1, n)
    b[:, :n], out[:] = rng.standard_normal((k, n)), 1
    add = bool(seed % 2)
    matmul(a, b, out, add)
    np.testing.assert_allclose(out[:m], a.astype(float) @ b + add, atol=2e-5)
    assert (out[m] == 1).all()


@pytest.mark.kernels
def test_exp_is_accurate():
    @numba.njit
    def exp_in_place(x):
        for j in range(0, x.shape[1], simd.LANES):
            simd.store(x, 0, j, simd.exp(simd.load(x, 0, j)))

    x = np.random.default_rng(0).uniform(-87, 88, (1, 2**16)).astype(np.float32)
    x[0, :2] = 0, np.nan
    y = x.copy()
    exp_in_place(y)
    assert y[0, 0] == 1 and np.isnan(y[0, 1])
    np.testing.assert_allclose(y, np.exp(x.astype(float)), rtol=2**-23)


def test_an_edit_to_any_file_of_the_kernels_changes_their_cache_key(tmp_path):
    """A kernel takes constants and inlined functions from other files, which numba misses."""
    ours = Path(compiling.__file__).parent
    folder = shutil.copytree(ours, tmp_path / "kernels", ignore=shutil.ignore_patterns("*cache*"))

    def cached_name():
        return runpy.run_path(str(folder / "compiling.py"))["kernel"](lambda: 0).__qualname__

    names = [cached_name()]
    assert cached_name() == names[0]
    for path in folder.rglob("*.py"):
        path.write_text(path.read_text() + "# edited\n")
        names.append(cached_name())
    assert len(set(names)) == len(names) > 10


def test_kernels_compile_where_no_cache_can_be_written(monkeypatch):
    monkeypatch.setattr(numba.core.caching.CacheImpl, "_locator_classes", [])
    assert kernel(lambda x: simd.lane_sum(simd.splat(x)))(1.0) == simd.LANES
