import numpy as np
import polars as pl
import pytest

from poiformer.utils.string_array import StringArray


@pytest.mark.parametrize("indices", [[], [-1], [3, 0, -1, 1, 2, 0, 4, 4, 0]])
def test_take_returns_strings_of_a_sliced_multi_chunk_series(indices):
    strings = ["Café 東京", None, "", "a" * 300, "7"]
    series = pl.concat([pl.Series(["outside the slice", *strings[:2]]), pl.Series(strings[2:])])[1:]
    actual = StringArray.from_series(series).take(np.array(indices, np.int32))
    assert actual == [(strings[index] or None) if index >= 0 else None for index in indices]
