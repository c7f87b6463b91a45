import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from beam_envlog._formats._shared import _hdf5
from beam_envlog._video import _clips


@pytest.mark.parametrize(("name", "user"), [("av", _clips), ("h5py", _hdf5)])
def test_no_thread_gets_a_library_that_another_is_still_importing(name, user, tmp_path, monkeypatch):
    user.library()  # so that the real one is put back
    (tmp_path / f"{name}.py").write_text("import time\ntime.sleep(0.3)\nis_whole = True\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, name)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(user.library)
        while name not in sys.modules and not first.done():
            pass
        assert user.library().is_whole
