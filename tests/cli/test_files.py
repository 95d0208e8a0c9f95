import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import taskgraph as tg
from taskgraph.cli import main
from tests.helpers import ROOT

# a, then b and c, which each get 2 GB from it. Each takes 4 s.
FORK = 'digraph "[red]fork\x1b" { node [size="4e9"]; a -> {b c} [size="2e9"] }'


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "120")
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    Path("fork.dot").write_text(FORK)


def makespans(output):
    return {policy: float(seconds) for policy, seconds in re.findall(r"^ (\w+) +([\d.]+) s ", output, re.M)}


def test_dot_prints_a_file_that_loads(capsys):
    assert main(["dot", "fork.dot", "--flops", "2e9"]) == 0
    Path("out.dot").write_text(capsys.readouterr().out, "utf-8")
    G = tg.load("out.dot").to_networkx()
    assert (G.nodes["a"]["cost"], G.edges["a", "c"]["nbytes"]) == (2, 2e9)


def test_a_dash_is_a_pipe():
    command = [sys.executable, "-m", "taskgraph", "dot", "-", "-o", "-"]
    piped = "[12:00] starting\ndigraph { é -> b }".encode("utf-16")
    child = subprocess.run(command, input=piped, cwd=ROOT, capture_output=True, timeout=100, check=True)
    Path("out.dot").write_bytes(child.stdout)
    g = tg.load("out.dot")
    assert (g.name, list(g.to_networkx().edges)) == ("stdin", [("é", "b")])
    assert b"warning: the graph starts on line 2" in child.stderr


def test_standard_input_from_a_file_and_a_file_called_dash(capsys, monkeypatch):
    Path("-").write_text("digraph { only }")
    with Path("fork.dot").open() as file:
        monkeypatch.setattr(sys, "stdin", file)
        assert main(["dot", "-", "-o", "fork.dot"]) == 2
        assert "is the file being read" in capsys.readouterr().err
        for name, said in [("./-", "1 task,"), ("-", "3 tasks,")]:
            assert main(["simulate", name, "-p", "heft"]) == 0
            assert said in capsys.readouterr().out
        assert main(["dot", "-"]) == 2
        assert "stdin: the file is empty" in capsys.readouterr().err


def test_dot_draws(dot_program):
    assert main(["dot", "fork.dot", "-o", "fork.svg"]) == 0
    assert Path("fork.svg").read_text("utf-8").count('class="node"') == 3


def test_simulate_compares_the_policies_and_saves_the_best(capsys):
    assert main(["simulate", "fork.dot", "--trace", "trace.json", "--report", "report.html"]) == 0
    output = capsys.readouterr().out
    assert "[red]fork\\x1b: 3 tasks, simulated on" in output and "Makespan (simulated)" in output
    assert makespans(output).keys() >= {"auto", "eager", "heft", "cpop", "peft", "search"}
    assert makespans(output)["search"] == 10
    events = json.loads(Path("trace.json").read_bytes())["traceEvents"]
    assert max(event["ts"] + event["dur"] for event in events if event["ph"] == "X") == 10e6
    assert "simulated" in Path("report.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("options", "seconds"),
    [
        ("-m 1", 12),
        ("-m cpu=2 --bandwidth 2e9 --latency 0.5", 9.5),
        ("-m cpu=1,gpu=1 --speed gpu=8", 1.5),
        ("-m cpu=1,gpu=1 --bandwidth cpu=inf,gpu=4e9 --no-contention", 8.5),
    ],
)
def test_the_machine_is_the_one_described(capsys, options, seconds):
    assert main(["simulate", "fork.dot", "-p", "heft,search", *options.split()]) == 0
    assert makespans(capsys.readouterr().out) == {"heft": seconds, "search": seconds}


@pytest.mark.parametrize(
    ("body", "seconds", "said"),
    [
        ("a -> b", 2, "no cost for 2 tasks, taken to last 1 s each"),
        ("a [tg_cost=3]; a -> b", 3, "no cost for 1 task, taken to last 0 s each"),
        ('a [tg_cost=3, tg_on="gpu:1"]', 3, "{'cpu': 4, 'gpu': 2}"),
        ("a [size=0]", 0, "0.0%"),
        ("", 0, "0 tasks"),
    ],
)
def test_simulate_says_what_it_assumed(capsys, body, seconds, said):
    Path("g.dot").write_text(f"digraph {{ {body} }}")
    assert main(["simulate", "g.dot"]) == 0
    output = capsys.readouterr().out
    assert set(makespans(output).values()) == {seconds} and said in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("dot absent.dot", "absent.dot"),
        ("dot loop.dot", "loop.dot: line 1: these tasks wait for each other"),
        ("dot program.py", "never runs Python"),
        ("dot fork.dot -o ./fork.dot", "is the file being read"),
        ("dot fork.dot -o picture", "can't tell a picture format"),
        ("simulate fork.dot --trace nowhere/t.json", "no such folder"),
        ("simulate fork.dot --trace out --report out", "named for two outputs"),
        ("simulate fork.dot -p best", "no policy called 'best'"),
        ("simulate fork.dot -m cpu=0", "from 1 to 4,096 devices"),
        ("simulate fork.dot --bandwidth 0", "bandwidth must be above 0"),
        ("simulate fork.dot --speed gpu=2", "the machine has only cpu"),
        ("simulate fork.dot --speed cpu=1e-320", "would take for ever"),
        ("simulate fork.dot --budget -1", "budget must be"),
    ],
)
def test_a_refusal_is_one_line_and_changes_nothing(capsys, arguments, message):
    Path("loop.dot").write_text("digraph { a -> a }")
    Path("program.py").write_text("open('ran', 'w')")
    assert main(arguments.split()) == 2
    output, error = capsys.readouterr()
    (line,) = [line for line in error.splitlines() if "compiling for this machine" not in line]
    assert not output and message in line
    assert len(list(Path().iterdir())) == 3 and Path("fork.dot").read_text() == FORK


@pytest.mark.parametrize("option", ["--machine=cpu:4", "--machine=cpu=1,cpu=2", "--speed=cpu=0", "--bandwidth=1GB"])
def test_a_misspelled_machine(capsys, option):
    with pytest.raises(SystemExit, match="2"):
        main(["simulate", "fork.dot", option])
    assert repr(option.partition("=")[2]) in capsys.readouterr().err
