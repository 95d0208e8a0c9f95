"""List this machine's devices, and say which are simulated."""

import argparse

from taskgraph.cli.inventory import find_devices, missing_gpu_hint
from taskgraph.cli.terminal import say, show_table, size


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--check", action="store_true", help="test each real device, and measure it")


def run(options: argparse.Namespace) -> int:
    devices = find_devices()
    rows = [(d.label, d.backing, size(d.info.memory) if d.info else "host", d.name) for d in devices]
    show_table(["Device", "Type", "Memory", "Name"], rows, numeric=["Memory"])
    if note := missing_gpu_hint(devices):
        say(note, "yellow")
    if options.check:
        from taskgraph.cli.selftest import check_devices  # the other commands needn't import the conformance suite

        return 0 if check_devices([device for device in devices if device.backing != "simulated"]) else 1
    return 0
