"""The harness, driven by contenders that report made-up times, so every figure has one right value."""

import json
import sys
import time

import pytest
from PIL import Image

import benchmarks
from benchmarks.__main__ import main
from benchmarks.harness import Bench, Missing, Samples, WrongResult, expect_equal, geometric_mean, timed


def reporting(*seconds):
    return iter(seconds).__next__


def test_contenders_take_turns_and_the_first_place_rotates():
    calls = []
    contenders = {name: lambda name=name: calls.append(name) or 1.0 for name in "abc"}
    Bench("x", "").compare("case", contenders, rounds=2)
    assert "".join(calls) == "abcbcacab"


def test_the_warm_up_is_dropped_and_times_are_per_unit():
    result = Bench("x", "").compare("case", {"a": reporting(999, 50, 10, 30, 20, 40)}, count=10, rounds=5)
    samples = result.seconds["a"]
    assert (samples.values, samples.median, samples.quartiles) == ((5, 1, 3, 2, 4), 3, (2, 4))


def test_ratios_pair_samples_from_the_same_round():
    contenders = {"ours": reporting(1, 1, 10, 2), "peer": reporting(1, 2, 20, 100)}
    assert Bench("x", "").compare("case", contenders, rounds=3).speedup("ours", over="peer") == Samples((2, 2, 50))


def test_the_geometric_mean_needs_every_case():
    assert geometric_mean([Samples((2, 1)), Samples((8, 9))]).values == pytest.approx((4, 3))
    assert geometric_mean([Samples((2, 1)), Missing("gone")]) == Missing("gone")


@pytest.mark.parametrize(
    ("figure", "bounds", "quick", "verdict"),
    [
        (Samples((1, 2, 9)), {"at_least": 2}, False, "met"),
        (Samples((1, 2, 9)), {"at_least": 2.1}, False, "missed"),
        (Samples((1, 2, 9)), {"at_most": 2}, False, "met"),
        (Samples((1, 2, 9)), {"at_least": 1, "at_most": 1.9}, False, "missed"),
        (Samples((1, 2, 9)), {"at_least": 2}, True, "not judged"),
        (Missing("gone"), {"at_least": 2}, False, "not judged"),
        (Samples((1, 2, 9)), {}, False, None),
    ],
)
def test_verdicts(figure, bounds, quick, verdict):
    bench = Bench("x", "", quick=quick)
    bench.ratio("label", figure, **bounds)
    assert bench.ratios[0].verdict == verdict


def test_only_the_work_is_on_the_clock(monkeypatch):
    ticks = []
    monkeypatch.setattr(time, "perf_counter", lambda: sum(ticks))
    contender = timed(
        lambda: ticks.append(1), reset=lambda: ticks.append(10), check=lambda _: ticks.append(100), repeats=2
    )
    assert contender() == 1
    assert ticks == [10, 1, 100] * 2


def test_a_wrong_result_names_its_case_and_contender():
    wrong = timed(lambda: [1, 3], check=lambda result: expect_equal(result, [1, 2]))
    with pytest.raises(WrongResult, match=r"tree, ours: got \[1 3\], expected \[1 2\]"):
        Bench("x", "").compare("tree", {"ours": wrong})


NEW_BENCHMARK = '''
from benchmarks.harness import Missing, expect_equal, section

@section
def broken(bench):
    expect_equal(1, 2)

@section
def slow(bench):
    """Slower than its peer."""
    result = bench.compare("case", {"ours": lambda: 4e-6, "peer": lambda: 1e-6, "other": Missing("install it")})
    bench.ratio("over peer", result.speedup("ours", "peer"), at_least=1)
    bench.ratio("over other", result.speedup("ours", "other"), at_least=1)
'''


@pytest.fixture
def new_file(tmp_path, monkeypatch):
    (tmp_path / "novel.py").write_text(NEW_BENCHMARK)
    monkeypatch.setattr(benchmarks, "__path__", [str(tmp_path)])
    yield
    sys.modules.pop("benchmarks.novel", None)


def test_a_new_file_is_a_benchmark(new_file, capsys):
    assert main(["novel:slow"]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[lines.index("novel:slow Slower than its peer.") + 1 :] == [
        "other is missing: install it",
        "case ours 4.00 us/run (4.00 to 4.00)",
        "peer 1.00 us/run (1.00 to 1.00) 0.250x the time",
        "other missing",
        "over peer 0.250x (0.250 to 0.250) target at least 1x: missed",
        "over other missing target at least 1x: not judged",
        "",
        "Targets: 0 met, 1 missed, 1 not judged",
    ]


def test_a_failed_section_fails_the_command_and_keeps_the_others(new_file, tmp_path):
    assert main(["--json", str(tmp_path / "out.json")]) == 1
    document = json.loads((tmp_path / "out.json").read_text())
    broken, slow = document["sections"]
    assert document["version"] == 1
    assert broken["error"] == "WrongResult: got 1, expected 2"
    assert slow["comparisons"][0]["seconds"]["peer"]["samples"] == [1e-6] * 7
    assert slow["comparisons"][0]["seconds"]["other"] == {"missing": "install it"}
    assert [ratio["verdict"] for ratio in slow["ratios"]] == ["missed", "not judged"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nope"], "no benchmark 'nope'; choose from novel"),
        (["novel:nope"], "choose from novel:broken, novel:slow"),
        (["--json", "no/such/folder/out.json"], "existing folder"),
        (["--from", "no/such.json"], "cannot read no/such.json"),
        (["--plot", __file__], "cannot make the folder"),
    ],
)
def test_bad_arguments_are_refused_before_anything_runs(new_file, capsys, arguments, message):
    with pytest.raises(SystemExit):
        main(arguments)
    captured = capsys.readouterr()
    assert message in captured.err
    assert not captured.out


@pytest.fixture
def saved(new_file, tmp_path, capsys):
    """The file that a run saved, and what the run printed."""
    main(["--json", str(tmp_path / "out.json")])
    return tmp_path / "out.json", capsys.readouterr().out


def test_saved_results_are_printed_and_saved_again_unchanged(saved, tmp_path, capsys):
    path, printed = saved
    assert main(["--from", str(path), "--json", str(tmp_path / "again.json")]) == 1
    assert capsys.readouterr().out == printed
    assert (tmp_path / "again.json").read_text() == path.read_text()


def test_markdown_is_alone_on_the_output(new_file, capsys):
    assert main(["novel:slow", "--markdown"]) == 0
    opening, *rest = capsys.readouterr().out.replace("\N{MULTIPLICATION SIGN}", "x").split("\n\n")
    assert opening.startswith("Measured on ")
    assert rest == [
        "### Slower than its peer",
        "`python -m benchmarks novel:slow`. other is missing: install it.",
        "| Time per run | ours | peer | other |\n| --- | ---: | ---: | ---: |\n| case | 4.00 µs | 1.00 µs | missing |",
        "| Figure | Measured | Target |\n| --- | --- | --- |\n"
        "| over peer | 0.250x (0.250 to 0.250) | at least 1x: **missed** |\n"
        "| over other | missing | at least 1x: not judged |\n",
    ]


def test_a_later_file_replaces_a_section_and_names_choose_among_them(saved, tmp_path, capsys):
    path, _ = saved
    later = tmp_path / "later.json"
    later.write_text(path.read_text().replace('"case": "case"', '"case": "a|b"'))
    assert main(["--from", str(path), "--from", str(later), "--markdown", "novel:slow"]) == 0
    output = capsys.readouterr().out
    assert output.count("###") == 1
    assert "| a\\|b | 4.00 µs |" in output


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "is of version 2"),
        ('"sections"', '"other"', "was not written by --json"),
        ("{", "", "was not written by --json"),
        ('"quick": false', '"quick": true', "differ in"),
    ],
)
def test_files_that_cannot_be_shown_are_refused(saved, tmp_path, capsys, old, new, message):
    path, _ = saved
    (tmp_path / "bad.json").write_text(path.read_text().replace(old, new))
    with pytest.raises(SystemExit):
        main(["--from", str(path), "--from", str(tmp_path / "bad.json")])
    assert message in capsys.readouterr().err


def test_plots_are_drawn_for_what_has_figures(saved, tmp_path):
    path, _ = saved
    path.write_text(path.read_text().replace("novel:slow", "overhead:compiled").replace("ours", "taskgraph"))
    main(["--from", str(path), "--plot", str(tmp_path / "plots")])
    pictures = sorted((tmp_path / "plots").iterdir())
    assert [each.name for each in pictures] == ["headline.png", "overhead-compiled.png", "targets.png"]
    for each in pictures:
        with Image.open(each) as picture:
            assert len(picture.getcolors(1 << 16)) > 2
