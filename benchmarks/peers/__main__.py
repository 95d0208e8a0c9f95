"""Installs the C++ peers' libraries from conda-forge into the cache folder, and nowhere else."""

import argparse
import shutil
import subprocess
import sys

from benchmarks.peers.native import library_prefix

PACKAGES = ("taskflow=4.0",)
CLIENTS = ("micromamba", "mamba", "conda")


def main() -> None:
    argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__).parse_args()
    client = next(filter(None, map(shutil.which, CLIENTS)), None)
    if client is None:
        sys.exit(f"The peers come from conda-forge, which needs one of these programs: {', '.join(CLIENTS)}.")
    prefix = library_prefix()
    verb = "install" if (prefix / "conda-meta").is_dir() else "create"
    # No dependencies: these are headers, built against the system compiler's own C++ library.
    options = ["--yes", "--quiet", "--no-deps", "--override-channels", "--channel", "conda-forge"]
    if subprocess.run([client, verb, *options, "--prefix", str(prefix), *PACKAGES]).returncode:
        sys.exit(f"{client} could not install {', '.join(PACKAGES)}.")
    print(f"Installed {', '.join(PACKAGES)} in {prefix}")


if __name__ == "__main__":
    main()
