"""List this machine's devices, and say which are simulated."""

import argparse

from taskgraph.cli.inventory import find_devices, left_out
from taskgraph.cli.terminal import say, show_table, size


def configure(parser: argparse.ArgumentParser) -> None:
    """It takes no options."""


def run(options: argparse.Namespace) -> int:
    devices = find_devices()
    rows = [(d.label, d.nature, size(d.info.memory) if d.info else "host", d.name) for d in devices]
    show_table(["Device", "Type", "Memory", "Name"], rows, numeric=["Memory"])
    if note := left_out(devices):
        say(note, "yellow")
    return 0
