"""Runs benchmarks. A wrong result or an error fails the command; a missed target or a missing peer is only reported."""

import argparse
import json
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

from benchmarks.harness import Bench, discovery, machine, report

JSON_VERSION = 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME[:SECTION]", help="what to run; by default everything")
    parser.add_argument("--list", action="store_true", help="list the sections, and run nothing")
    parser.add_argument("--quick", action="store_true", help="tiny sizes: checks the results, and judges no target")
    parser.add_argument("--json", type=Path, metavar="PATH", help="also write every sample and ratio to this file")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(argv)
    if options.json and (options.json.is_dir() or not options.json.parent.is_dir()):
        parser.error(f"--json needs the name of a file in an existing folder, not {options.json}")
    try:
        sections = discovery.select(options.names)
    except discovery.UnknownName as error:
        parser.error(str(error))
    if options.list:
        for section in sections:
            print(f"{section.name:<24}{section.title}")
        return 0

    description = machine.describe()
    report.print_machine(description)
    benches = []
    for section in sections:
        report.print_heading(section.name, section.title)
        bench = Bench(section.name, section.title, quick=options.quick)
        benches.append(bench)
        try:
            section.run(bench)
        except Exception as error:  # one broken section must not cost the others' results
            traceback.print_exc()
            bench.error = f"{type(error).__name__}: {error}"
        report.print_section(bench)
    report.print_summary(benches)

    if options.json:
        document = {
            "version": JSON_VERSION,
            "quick": options.quick,
            "machine": description,
            "sections": [report.as_json(bench) for bench in benches],
        }
        options.json.write_text(json.dumps(document, indent=1) + "\n", encoding="utf-8")
    return 1 if any(bench.error for bench in benches) else 0


if __name__ == "__main__":
    sys.exit(main())
