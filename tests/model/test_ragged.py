import pickle

import numpy as np

from beam_envlog._model import _ragged


def test_only_the_whole_column_remembers_its_flat_array():
    column = _ragged.cut(np.arange(6.0), np.array([1, 3, 2]))
    assert (type(column), [row.tolist() for row in column]) == (np.ndarray, [[0], [1, 2, 3], [4, 5]])
    assert _ragged.packed(column).lengths.tolist() == [1, 3, 2]
    for other in (
        column[1:],
        column[::-1],
        column[1:][1:],
        column[[0, 2]],
        column.copy(),
        pickle.loads(pickle.dumps(column)),
    ):
        assert _ragged.packed(other) is None
