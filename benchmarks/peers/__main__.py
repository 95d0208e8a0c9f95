"""Installs the C++ peers' libraries: Debian's with apt, through sudo if need be, and Taskflow from conda-forge into the
cache folder. What is there already is left alone, and one source failing doesn't stop the other."""

import argparse
import os
import shutil
import subprocess
import sys

from benchmarks.peers.native import library_prefix

DEBIAN_PACKAGES = ("g++", "pkg-config", "libtbb-dev", "libstarpu-dev", "libconcurrentqueue-dev")
CONDA_PACKAGES = ("taskflow=4.0",)
CLIENTS = ("micromamba", "mamba", "conda")


def _has(package: str) -> bool:
    query = ["dpkg-query", "--show", "--showformat=${db:Status-Status}", package]
    return subprocess.run(query, capture_output=True, text=True).stdout == "installed"


def from_debian() -> str | None:
    """Returns what went wrong, if anything did."""
    if not shutil.which("apt-get"):
        return f"There is no apt here. Install your system's equivalents of {', '.join(DEBIAN_PACKAGES)}."
    if wanted := [package for package in DEBIAN_PACKAGES if not _has(package)]:
        as_root = [] if os.geteuid() == 0 else ["sudo"]
        if as_root and not shutil.which("sudo"):
            return f"There is no sudo here. As root, run: apt-get install {' '.join(wanted)}"
        apt = [*as_root, "env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]
        subprocess.run([*apt, "update"])  # if it fails, the lists at hand may still do
        if subprocess.run([*apt, "install", "--yes", "--no-install-recommends", *wanted]).returncode:
            return f"apt could not install {', '.join(wanted)}."
    print(f"Installed: {', '.join(DEBIAN_PACKAGES)}")
    return None


def from_conda_forge() -> str | None:
    """Returns what went wrong, if anything did."""
    prefix = library_prefix()
    if not all(any(prefix.glob(f"conda-meta/{package.replace('=', '-')}.*.json")) for package in CONDA_PACKAGES):
        client = next(filter(None, map(shutil.which, CLIENTS)), None)
        if client is None:
            return f"Taskflow comes from conda-forge, which needs one of these programs: {', '.join(CLIENTS)}."
        verb = "install" if (prefix / "conda-meta").is_dir() else "create"
        # No dependencies: these are headers, built against the system compiler's own C++ library.
        options = ["--yes", "--quiet", "--no-deps", "--override-channels", "--channel", "conda-forge"]
        if subprocess.run([client, verb, *options, "--prefix", str(prefix), *CONDA_PACKAGES]).returncode:
            return f"{client} could not install {', '.join(CONDA_PACKAGES)}."
    print(f"Installed in {prefix}: {', '.join(CONDA_PACKAGES)}")
    return None


def main() -> None:
    argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__).parse_args()
    if problems := [problem for problem in (from_debian(), from_conda_forge()) if problem]:
        sys.exit("\n".join(problems))


if __name__ == "__main__":
    main()
