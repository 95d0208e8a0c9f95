"""Bars for runs and streams, in a terminal and in a real Jupyter kernel."""

import asyncio
import os
import signal
import textwrap

import pytest

import taskgraph as tg
from tests.helpers import PATIENCE, ROOT, Gate, cpu, inc, single, throw


def test_a_run_counts_its_tasks_or_its_passes(capsys):
    g = tg.Graph("sums")
    tasks = g.add_many(inc, 30)
    assert tg.run(g, progress=True)[[tasks[0], tasks[2]]] == [1, 3]
    assert tg.run(g, progress="[bold]again\x1b", repeat=7).passes == 7
    tg.run(g, progress=True, until=tasks[0])
    first, second, third = capsys.readouterr().err.splitlines()
    assert "sums" in first and "30/30" in first and "[bold]again\\x1b" in second and "7/7" in second and "1/?" in third


def test_a_run_with_a_bar_fails_and_is_interrupted_as_any_other():
    gate, g = Gate(), tg.Graph()
    g.add(throw, KeyError(), g.add(lambda: (os.kill(os.getpid(), signal.SIGINT), gate())))
    g.add(asyncio.sleep, 1000, on="asyncio")
    with cpu() as rt:
        with pytest.raises(tg.RunError):
            rt.run(single(throw, KeyError())[0], progress=True)
        gate.open()
        with pytest.raises(KeyboardInterrupt):
            rt.run(g, progress=True)
        assert not rt._active_runs.all()


def test_a_notebook_shows_bars_with_no_widgets():
    manager = pytest.importorskip("jupyter_client.manager")
    pytest.importorskip("ipykernel")
    cell = """
        import asyncio, sys
        sys.modules["ipywidgets"] = None
        import taskgraph as tg

        g = tg.Graph("<b>")
        g.add(asyncio.sleep, 0.3, on="asyncio")
        g.add(int)
        tg.run(g, progress=True)
        async with tg.Runtime() as rt:
            runs = [run async for run in rt.astream(g, [{}] * 3, progress="items")]
    """
    messages = []
    with manager.run_kernel(cwd=ROOT) as client:
        reply = client.execute_interactive(textwrap.dedent(cell), timeout=2 * PATIENCE, output_hook=messages.append)
    assert reply["content"]["status"] == "ok"
    assert [message for message in messages if message["msg_type"] == "stream"] == []
    bars = {}
    for message in messages:
        if message["msg_type"] in ("display_data", "update_display_data"):
            content = message["content"]
            bars.setdefault(content["transient"]["display_id"], []).append(content["data"]["text/html"])
    of_run, of_stream = bars.values()
    assert of_run[0].startswith("&lt;b&gt; <progress") and any('value="1" max="2"' in bar for bar in of_run)
    assert 'value="2" max="2"' in of_run[-1] and 'value="3" max="3"' in of_stream[-1]
