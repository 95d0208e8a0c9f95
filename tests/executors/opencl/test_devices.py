"""Finding, choosing and describing devices, and their memory."""

import os
import subprocess
import sys
from pathlib import Path

import pyopencl as cl
import pytest

from executors.opencl import OpenCLExecutor, discover, drivers, may_have_gpu
from executors.opencl import device as devices
from taskgraph.device import DeviceError
from tests.executors.opencl.rig import Rig

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="depends on how Linux lists its drivers")


def python(code, **environment):
    root = Path(__file__).parents[3]
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=root, env=os.environ | environment, capture_output=True, text=True, timeout=60
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_describing_a_kernel_loads_no_driver():
    code = "import sys; from executors import opencl; opencl.Kernel('', args=(opencl.Local(4),)); opencl.may_have_gpu()"
    assert python(f"{code}; print('pyopencl' in sys.modules)") == "False\n"


@linux_only
def test_with_no_driver_there_are_no_devices_and_the_error_says_what_to_install(tmp_path):
    code = """
from executors import opencl
from executors.opencl import device
device.register_intel_runtime = lambda: None
print(opencl.discover())
try:
    opencl.OpenCLExecutor()
except RuntimeError as error:
    print(error)
"""
    output = python(code, OCL_ICD_VENDORS=str(tmp_path), OCL_ICD_FILENAMES="")
    assert output == f"[]\nno usable OpenCL device was found. {drivers.INSTALL_HINT}\n"


@linux_only
def test_only_a_driver_that_is_not_known_to_be_for_cpus_may_have_a_gpu(tmp_path, monkeypatch):
    monkeypatch.setenv("OCL_ICD_VENDORS", str(tmp_path))
    monkeypatch.setenv("OCL_ICD_FILENAMES", "/opt/lib/libintelocl.so")
    (tmp_path / "pocl.icd").write_text("libpocl.so.2\n")
    (tmp_path / "empty.icd").touch()
    assert not may_have_gpu()
    (tmp_path / "nvidia.icd").write_text("libnvidia-opencl.so.1\n")
    assert may_have_gpu()
    monkeypatch.setenv("OCL_ICD_VENDORS", str(tmp_path / "pocl.icd"))
    assert not may_have_gpu()
    monkeypatch.setenv("OCL_ICD_FILENAMES", "libamdocl64.so")
    assert may_have_gpu()


@linux_only
def test_intels_pip_runtime_is_added_once_after_the_users_own(tmp_path, monkeypatch):
    library = tmp_path / "lib" / "libintelocl.so"
    library.parent.mkdir()
    library.touch()
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    monkeypatch.setenv("OCL_ICD_FILENAMES", "mine.so")
    drivers.register_intel_runtime()
    drivers.register_intel_runtime()
    assert os.environ["OCL_ICD_FILENAMES"] == f"mine.so:{library}"


def test_a_device_is_chosen_by_index_or_by_handle(opencl, device):
    found = [executor.describe() for executor in discover()]
    assert [opencl(index).describe() for index in range(len(found))] == found
    assert opencl().describe() == opencl(device.handle).describe() == found[0]
    assert (found[0].kind, found[0].simulated) == ("gpu", False)
    assert found[0].emulated == bool(device.handle.type & cl.device_type.CPU)
    for index in (len(found), -1):
        with pytest.raises(DeviceError, match=f"no OpenCL device {index}; the usable ones are 0: "):
            opencl(index)


def test_a_device_that_is_listed_but_cannot_build_is_not_trusted(opencl, monkeypatch):
    monkeypatch.setattr(devices, "_devices", {})
    monkeypatch.setattr(devices, "_PROBE", "no compiler accepts this")
    assert discover() == []
    with pytest.raises(DeviceError, match="doesn't work: the kernel doesn't compile"):
        opencl()


@linux_only
def test_a_device_opens_with_nowhere_for_pyopencl_to_cache(opencl, tmp_path):
    (tmp_path / "file").touch()
    code = "from executors import OpenCLExecutor; print(OpenCLExecutor().describe().kind)"
    assert python(code, XDG_CACHE_HOME=str(tmp_path / "file"), POCL_CACHE_DIR=str(tmp_path / "pocl")) == "gpu\n"


@linux_only
def test_a_forked_child_gets_an_error_instead_of_a_hang(opencl):
    code = """
import os
import taskgraph as tg
from executors import opencl
opencl.OpenCLExecutor()
if os.fork() == 0:
    try:
        opencl.OpenCLExecutor()
    except RuntimeError as error:
        print(opencl.discover(), error, flush=True)
    try:
        tg.execute("relu", 1.0, on="gpu")
    except tg.GraphError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
"""
    direct, in_a_graph = python(code).splitlines()
    assert direct.startswith("[] OpenCL can't be used in a fork")
    assert "OpenCL can't be used in a fork" in in_a_graph


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"streams": 0}, ValueError),
        ({"streams": 1.5}, TypeError),
        ({"memory": -1}, ValueError),
        ({"device": "a"}, TypeError),
    ],
)
def test_bad_options_are_named(options, error):
    with pytest.raises(error, match=f"{next(iter(options))} must be"):
        OpenCLExecutor(**options)


def test_memory_is_limited_and_comes_back(opencl, either_link):
    executor = opencl(memory=1e3)
    assert executor.describe().memory == 1000
    with Rig(executor):
        first = executor.allocate(600)
        with pytest.raises(MemoryError, match="400 of 1,000 bytes free, too few for 401"):
            executor.allocate(401)
        executor.free(first)
        executor.allocate(1000)
    with Rig(executor):
        executor.allocate(1000)


def test_one_buffer_is_no_larger_than_the_driver_allows(opencl, device):
    executor, largest = opencl(memory=1 << 60), device.handle.max_mem_alloc_size
    info = executor.describe()
    assert (info.memory, info.largest_buffer or info.memory) == (device.handle.global_mem_size, largest)
    with Rig(executor), pytest.raises(MemoryError, match=f"{largest + 1:,}"):
        executor.allocate(largest + 1)


def test_an_executor_serves_one_runtime_at_a_time(rig):
    with pytest.raises(DeviceError, match="in use by another runtime"):
        Rig(rig.executor)
