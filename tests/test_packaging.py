"""The project as users get it: built, installed somewhere else, and run far from the checkout.

Each install has an environment of its own, which borrows this one's dependencies, so nothing is downloaded.
"""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from taskgraph.cli.demo.samples import make_samples

ROOT = Path(__file__).parent.parent
PACKAGES = ("taskgraph", "executors")
NOTICE = "compiling for this machine"
OFFLINE = ("--no-deps", "--no-index", "--no-build-isolation")

# A new install compiles every kernel that it runs.
pytestmark = pytest.mark.timeout(300)


def run(*command, cwd, **variables):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "NUMBA_", "GIT_"))}
    done = subprocess.run(command, cwd=cwd, env=inherited | variables, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, f"{command}\n{done.stdout}\n{done.stderr}"
    return done


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy of the project, so that building leaves nothing in the checkout."""
    copy = tmp_path_factory.mktemp("source") / "project"
    shutil.copytree(
        ROOT, copy, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist", "venv")
    )
    return copy


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    """Built by way of the sdist, so a file that either leaves out is missed."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, source, cwd=folder)
    (built,) = folder.glob("*.whl")
    return built


def install(requirement, prefix):
    venv.create(prefix, symlinks=True)
    python = prefix / "bin" / "python"
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": prefix}))
    # This path is searched last and its own .pth files are not read, so an editable install stays out of sight.
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib") + "\n")
    run(python, "-m", "pip", "install", "--ignore-installed", *OFFLINE, requirement, cwd=prefix)
    for package in PACKAGES:
        origin = run(python, "-c", f"import importlib.util as u; print(u.find_spec({package!r}).origin)", cwd=prefix)
        assert Path(origin.stdout.strip()).is_relative_to(packages)
    return prefix / "bin" / "taskgraph"


def check_demo(*command, folder, **variables):
    folder.mkdir()
    done = run(*command, cwd=folder, **variables)
    assert list(folder.rglob("*.dot"))
    assert list(folder.rglob("*.png"))
    (trace,) = folder.rglob("*.json")
    assert any(event["ph"] == "X" for event in json.loads(trace.read_text())["traceEvents"])
    return done


@contextmanager
def read_only(folder):
    """Gives the words to put before a command so that it can't write there, even as root."""
    launcher = ()
    if os.geteuid() == 0:
        if not shutil.which("setpriv"):
            pytest.skip("root ignores permissions, and there is no setpriv to give that up")
        launcher = ("setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override")
    subprocess.run(["chmod", "-R", "a-w", folder], check=True)
    try:
        probe = f"import os; print(os.access({str(folder)!r}, os.W_OK))"
        assert run(*launcher, sys.executable, "-c", probe, cwd=folder).stdout == "False\n"
        yield launcher
    finally:
        subprocess.run(["chmod", "-R", "u+w", folder], check=True)


def test_the_wheel_holds_every_file_of_the_packages_and_nothing_else(source, wheel):
    with zipfile.ZipFile(wheel) as archive:
        shipped = {name for name in archive.namelist() if ".dist-info/" not in name}
    files = (path for package in PACKAGES for path in (source / package).rglob("*") if path.is_file())
    assert shipped == {path.relative_to(source).as_posix() for path in files}
    assert {"taskgraph/py.typed", "executors/py.typed"} <= shipped
    assert any(name.endswith(".cl") for name in shipped)
    assert wheel.name.endswith("-py3-none-any.whl")


def test_the_demo_runs_from_a_wheel_installed_read_only(wheel, tmp_path):
    command = install(wheel, tmp_path / "environment")
    driver_cache = os.environ.get("POCL_CACHE_DIR", os.path.expanduser("~/.cache/pocl/kcache"))
    caches = {"XDG_CACHE_HOME": str(tmp_path / "cache"), "POCL_CACHE_DIR": driver_cache}
    with read_only(tmp_path / "environment") as launcher:
        first = check_demo(*launcher, command, "demo", folder=tmp_path / "work", **caches)
        assert (first.stderr.count(NOTICE), first.stdout.count(NOTICE)) == (1, 0)
        photos = make_samples(tmp_path / "photos", count=5, height=24, width=32)[0].parent
        assert NOTICE not in check_demo(*launcher, command, "demo", photos, folder=tmp_path / "again", **caches).stderr


def test_the_demo_runs_when_installed_from_a_git_url(source, tmp_path):
    repository = shutil.copytree(source, tmp_path / "repository", ignore=shutil.ignore_patterns("*.egg-info"))
    shutil.copy(ROOT / ".gitignore", repository)
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
    for arguments in (["init"], ["add", "."], ["commit", "--message", "All of it"]):
        run(*git, *arguments, cwd=repository)
    command = install(f"git+{repository.as_uri()}", tmp_path / "environment")
    # The wheel's test starts cold. This one borrows the checkout's machine code, valid only for equal sources.
    (packages,) = (tmp_path / "environment").glob("lib/*/site-packages")
    for compiled in (file for package in PACKAGES for file in (ROOT / package).rglob("*.nb[ic]")):
        folder = packages / compiled.parent.relative_to(ROOT)
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(compiled, folder)
    make_samples(tmp_path / "photos", count=5, height=24, width=32)
    check_demo(command, "demo", tmp_path / "photos", folder=tmp_path / "work")


CPU_ONLY_PROGRAM = """
import sys
import numpy as np
import taskgraph as tg
from executors import CPUExecutor

g = tg.Graph()
total = g.add(np.sum, g.add(np.arange, 5))
positive = g.add(tg.ops.relu, np.array([-1, 2], np.float32), on="cpu")
with tg.Runtime(CPUExecutor(threads=2)) as rt:
    for run in (rt.run(g), tg.run(g)):
        assert run[total] == 10 and list(run[positive]) == [0, 2]
print(*sys.modules)
"""


def test_a_cpu_only_program_imports_no_library_it_does_not_use():
    modules = set(run(sys.executable, "-c", CPU_ONLY_PROGRAM, cwd=ROOT).stdout.split())
    assert "taskgraph" in modules
    assert not modules & {"pyopencl", "networkx", "graphviz", "rich", "PIL"}


@pytest.mark.parametrize(
    ("arguments", "unused"),
    [(["--help"], "numba"), (["simulate", "-p", "heft", "g.dot"], "taskgraph.core.entry")],
    ids=["help", "simulate"],
)
def test_a_command_loads_no_machine_code_that_it_does_not_use(arguments, unused, tmp_path):
    (tmp_path / "g.dot").write_text("digraph { a -> b }")
    command = sys.executable, "-X", "importtime", "-m", "taskgraph", *arguments
    imported = run(*command, cwd=tmp_path, PYTHONPATH=str(ROOT)).stderr.split()
    assert "taskgraph.cli" in imported and unused not in imported
