"""Each row of docs/scipy.md gives what SciPy gives."""

import re
from pathlib import Path

import numpy as np
import pytest

import convprim

signal, ndimage = pytest.importorskip("scipy.signal"), pytest.importorskip("scipy.ndimage")
PAGE = (Path(__file__).parents[2] / "docs" / "scipy.md").read_text()
ROWS = re.findall(r"^\| `(.+)` \| `(.+)` \|$", PAGE, re.MULTILINE)


def test_reads_every_row():
    assert len(ROWS) == PAGE.count("\n| `") > 0


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-12), (np.float32, 2e-5)])
@pytest.mark.parametrize(("theirs", "ours"), ROWS, ids=[row[0] for row in ROWS])
def test_agrees(theirs, ours, dtype, tolerance):
    generator = np.random.default_rng(0)
    shapes = {"a": (67, 90), "k": (4, 5), "s": (500,), "h": (12,), "rgb": (20, 31, 3)}
    arrays = {name: generator.standard_normal(shape).astype(dtype) for name, shape in shapes.items()}
    bell = signal.windows.gaussian(17, 2)
    arrays["g"] = (bell / bell.sum()).astype(dtype)
    arrays |= {name.upper(): array[None, None] for name, array in arrays.items()}
    names = {**vars(convprim), **arrays, "np": np, "signal": signal, "ndimage": ndimage}
    result, expected = eval(ours, names), eval(theirs, names)
    assert result.dtype == dtype and result.shape in (expected.shape, (1, 1, *expected.shape))
    np.testing.assert_allclose(result.reshape(expected.shape), expected, rtol=0, atol=tolerance)
