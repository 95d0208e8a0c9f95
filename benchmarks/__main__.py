"""Runs benchmarks. A wrong result or an error fails the command; a missed target or a missing peer is only reported."""

import argparse
import contextlib
import importlib.util
import os
import sys
import time
import traceback
from collections.abc import Sequence
from pathlib import Path

from benchmarks.harness import Bench, discovery, machine, markdown, report, results
from benchmarks.harness.results import Results


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME[:SECTION]", help="what to run; by default everything")
    parser.add_argument("--list", action="store_true", help="list the sections, and run nothing")
    parser.add_argument("--quick", action="store_true", help="tiny sizes: checks the results, and judges no target")
    parser.add_argument(
        "--setup", default="", metavar="TEXT", help='only OpenCL setups with this in their label, as "pocl, copying"'
    )
    parser.add_argument("--json", type=Path, metavar="PATH", help="also write every sample and ratio to this file")
    parser.add_argument("--plot", type=Path, metavar="DIR", help="also draw the results, as PNG files in this folder")
    parser.add_argument("--markdown", action="store_true", help="print Markdown tables; the text goes to stderr")
    parser.add_argument(
        "--from",
        type=Path,
        action="append",
        dest="saved",
        metavar="JSON",
        help="show what --json saved, and run nothing; given again, later files' sections replace earlier ones'",
    )
    return parser


def _prepare_outputs(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    """Before minutes of measuring, not after."""
    if options.json and (options.json.is_dir() or not options.json.parent.is_dir()):
        parser.error(f"--json needs the name of a file in an existing folder, not {options.json}")
    if options.plot:
        if not importlib.util.find_spec("matplotlib"):
            parser.error("--plot needs matplotlib, which is in the dev extra")
        try:
            options.plot.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            parser.error(f"--plot cannot make the folder {options.plot}: {error.strerror}")


def _saved(paths: Sequence[Path], names: Sequence[str]) -> Results:
    found = results.load(paths)
    if names:
        chosen = {}
        for name in names:
            if not (matches := {each.name: each for each in found.benches if f"{each.name}:".startswith(f"{name}:")}):
                held = ", ".join(each.name for each in found.benches)
                raise discovery.UnknownName(f"the saved results have no {name!r}; choose from {held}")
            chosen |= matches
        found.benches = list(chosen.values())
    return found


def _measure(sections: Sequence[discovery.Section], quick: bool, setup: str, path: Path | None) -> Results:
    found = Results(machine.describe(), quick, [])
    report.print_machine(found.machine)
    for section in sections:
        report.print_heading(section.name, section.title)
        bench = Bench(section.name, section.title, quick=quick, setup=setup)
        found.benches.append(bench)
        start = time.monotonic()
        try:
            section.run(bench)
        except Exception as error:  # one broken section must not cost the others' results
            traceback.print_exc()
            bench.error = f"{type(error).__name__}: {error}"
        report.print_section(bench)
        sys.stdout.flush()
        print(f"  This section took {time.monotonic() - start:.1f} s.", file=sys.stderr)
        if path:  # nor must an interruption
            results.save(found, path)
    report.print_summary(found.benches)
    return found


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(argv)
    try:
        saved = _saved(options.saved, options.names) if options.saved else None
        sections = saved.benches if saved else discovery.select(options.names)
    except (discovery.UnknownName, results.Unreadable) as error:
        parser.error(str(error))
    if options.list:
        for section in sections:
            print(f"{section.name:<24}{section.title}")
        return 0
    _prepare_outputs(parser, options)

    with contextlib.redirect_stdout(sys.stderr if options.markdown else sys.stdout):
        found = saved or _measure(sections, options.quick, options.setup, options.json)
        if saved and options.json:
            results.save(saved, options.json)
        if saved and not options.markdown:
            report.print_all(saved)
        if options.plot:
            from benchmarks.harness import plots

            print(f"Pictures drawn in {options.plot}: {len(plots.draw(found, options.plot))}")
    if options.markdown:
        print(markdown.render(found))
    return 1 if any(bench.error for bench in found.benches) else 0


if __name__ == "__main__":
    os.environ["TASKGRAPH_CACHE_DIR"] = ""  # no figure may depend on costs that another program learned
    sys.exit(main())
