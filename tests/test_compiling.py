"""The cache of machine code may cost time, but never a result."""

import importlib.util
import shutil
import sys

import numba
import pytest
from numba.core import event

from taskgraph.compiling import jit, jit_entry, on_first_compile
from tests.helpers import ROOT

SOURCE = """
def double(x):
    return x * 2
"""


@pytest.fixture
def fresh(tmp_path, monkeypatch):
    """Makes the function anew, as another process would."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "loops.py").write_text(SOURCE)
    spec = importlib.util.spec_from_file_location("loops", tmp_path / "loops.py")
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, "loops", module)
    spec.loader.exec_module(module)
    return lambda **options: jit(module.double, **options)


def was_loaded(function):
    assert function(21) == 42
    return bool(function.stats.cache_hits)


def flip_a_bit(content):
    middle = len(content) // 2
    return content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]


@pytest.mark.parametrize("files", ["*.nbi", "*.nbc"])
@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-9], lambda b: bytes(len(b))])
def test_a_damaged_file_is_replaced(fresh, tmp_path, files, damage):
    assert not was_loaded(fresh())
    (file,) = tmp_path.rglob(files)
    file.write_bytes(damage(file.read_bytes()))
    assert not was_loaded(fresh())
    assert was_loaded(fresh())


def test_machine_code_with_one_wrong_bit_is_not_run(fresh, tmp_path):
    assert not was_loaded(fresh())
    (file,) = tmp_path.rglob("*.nbc")
    file.write_bytes(flip_a_bit(file.read_bytes()))
    assert not was_loaded(fresh())


def test_code_saved_under_another_signatures_name_is_not_run(fresh, tmp_path):
    """Two processes that save at once both pick the first free name."""
    function = fresh()
    assert (function(21), function(0.25)) == (42, 0.5)
    for_integers, for_floats = sorted(tmp_path.rglob("*.nbc"))
    shutil.copy(for_integers, for_floats)
    assert fresh()(0.25) == 0.5


@pytest.mark.parametrize("files", ["*.nbi", "*.nbc"])
def test_a_file_that_cannot_be_written_is_done_without(fresh, tmp_path, files):
    assert not was_loaded(fresh())
    (file,) = tmp_path.rglob(files)
    file.unlink()
    file.mkdir()  # which stops root too
    function = fresh()
    assert not was_loaded(function)
    function.recompile()
    assert function(1) == 2


def test_a_folder_that_is_lost_after_the_import_is_done_without(fresh, tmp_path):
    function = fresh()
    shutil.rmtree(tmp_path / "cache")
    (tmp_path / "cache").touch()
    assert not was_loaded(function)


def test_an_edit_to_any_source_is_a_miss(fresh, tmp_path):
    before, after = tmp_path / "before.py", tmp_path / "after.py"
    before.write_text("GAIN = 1")
    after.write_text("GAIN = 2")
    assert [was_loaded(fresh(sources=[file])) for file in (before, before, after)] == [False, True, False]


def test_nothing_else_turns_numbas_cache_on():
    sources = [file for package in ("taskgraph", "executors") for file in (ROOT / package).rglob("*.py")]
    caching = [
        f.name for f in sources if any(word in f.read_text("utf-8") for word in ("cache=True", "enable_caching"))
    ]
    assert caching == ["cache.py"]  # in its docstring


def test_a_listener_hears_once_of_compiling_and_never_of_loading(fresh):
    heard = []
    for _ in range(2):
        with on_first_compile(lambda: heard.append("compiling")):
            function = fresh()
            assert (function(21), function(0.25)) == (42, 0.5)
        assert heard == ["compiling"]
    assert fresh()(1j) == 2j and heard == ["compiling"]


DIAMOND = """
from taskgraph.compiling import jit_callee

@jit_callee
def bottom(x, limit):
    return min(x, limit)

@jit_callee
def left(x):
    return bottom(x, 3)

def right(x):
    return bottom(x, 5)

jit_callee(right, forceinline=True)

def top(x):
    return 10 * left(x) + right(x)
"""


def test_callees_are_compiled_once_and_link_into_any_caller(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "diamond.py").write_text(DIAMOND)
    top = importlib.import_module("diamond").top
    with event.install_recorder("numba:compile") as recorder:
        assert jit_entry(top)(4) == numba.njit(top)(4) == top(4) == 34
    names = [each.data["dispatcher"].py_func.__name__ for _, each in recorder.buffer if each.is_start]
    assert [names.count(name) for name in ("bottom", "left", "right")] == [1, 1, 1]
    again = jit_entry(top)
    assert again(9) == 35 and again.stats.cache_hits
