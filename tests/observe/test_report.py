import time

import numpy as np
import pytest
from selenium.webdriver import ActionChains, Keys

import taskgraph as tg
from executors import CPUExecutor, NPUExecutor
from taskgraph.observe.report import write_report
from tests import helpers
from tests.helpers import nothing, throw
from tests.observe.made_up import HOSTILE, MS, cpu, record


class Page:
    def __init__(self, browser, path):
        self.browser = browser
        browser.get_log("browser")
        browser.get(path.as_uri())

    def __getitem__(self, selector):
        return self.browser.find_element("css selector", selector)

    def js(self, expression):
        """Its value after the next frame."""
        return self.browser.execute_async_script(f"requestAnimationFrame(() => arguments[0]({expression}))")

    def point(self, share, lane):
        """Actions, with the pointer on a lane and that share of the way along the view."""
        self.js("canvas.scrollIntoView({block: 'center'})")
        x = self.js(f"GUTTER + {share} * (width - GUTTER) - width / 2")
        y = self.js(f"data.rows.find((row) => row.label == '{lane}').top + 10 - height / 2")
        return ActionChains(self.browser, duration=0).move_to_element_with_offset(self["canvas"], int(x), int(y))

    def colour(self, share, lane):
        y = f"data.rows.find((row) => row.label == '{lane}').top + 3"
        return self.js(f"[...pen.getImageData(GUTTER + {share} * (width - GUTTER), {y}, 1, 1).data]")

    def check_quiet(self):
        """No script failed, and the page's policy had nothing to block."""
        assert [entry for entry in self.browser.get_log("browser") if entry["level"] == "SEVERE"] == []
        assert self.js("[window.attacked, performance.getEntriesByType('resource').length]") == [None, 0]


def test_the_timeline_draws_zooms_pans_and_finds(browser, tmp_path):
    spans = [cpu("first", 0, 40 * MS), cpu("second", 60 * MS, 100 * MS, 1)]
    page = Page(browser, write_report(record(spans, [("first", "second")]), tmp_path / "report.html"))
    assert [page.colour(share, "worker 0")[3] for share in (0.25, 0.75)] == [255, 0]
    page.point(0.75, "worker 1").click().perform()
    assert page["#tip"].text == "second\nnothing: 40 ms, from 60 ms\nwaited 20 ms after first"
    assert page["#details"].text.startswith("second · ")

    page["#in"].click()
    assert page.js("[from, to]") == [25 * MS, 75 * MS]
    page.point(0.8, "worker 0").click_and_hold().move_by_offset(-700, 0).release().perform()
    assert page.js("[from, to]") == [50 * MS, 100 * MS]
    assert [page.colour(0.25, lane)[3] for lane in ("worker 0", "worker 1")] == [0, 255]
    page["canvas"].send_keys("-")
    assert page.js("[from, to]") == [0, 100 * MS]
    page.js("canvas.dispatchEvent(new WheelEvent('wheel', {deltaY: -100}))")  # that scrolls the page
    assert page.js("to - from") == 100 * MS
    page.js("canvas.dispatchEvent(new WheelEvent('wheel', {deltaY: -100, ctrlKey: true}))")
    assert page.js("to - from") < 60 * MS
    page["#critical button"].click()
    assert page.js("[from, to]") == [0, 52 * MS]

    page["#all"].click()
    page["#find"].send_keys("SECO")
    assert page["#found"].text.startswith("1 found")
    assert page.colour(0.25, "worker 0")[3] < 100 < page.colour(0.75, "worker 1")[3]
    assert "A serial bottleneck" in page["#advice"].text
    page.check_quiet()


def test_names_and_errors_stay_text(browser, dot_program, tmp_path):
    g = tg.Graph(HOSTILE[0])
    last = g.add(tg.ops.relu, np.ones(10, np.float32), on="npu")
    for name in HOSTILE:

        def task(_, name=name):
            with tg.span(name):
                time.sleep(0.1 if name == HOSTILE[1] else 0)

        task.__name__ = name
        last = g.add(task, last, name=name)
    g.add(throw, ValueError(HOSTILE[1]), last)
    with tg.Runtime(CPUExecutor(threads=2), NPUExecutor(), trace=True) as rt:
        run = rt.submit(g)
    page = Page(browser, run.report(tmp_path / "report.html"))
    assert page["h1"].text == HOSTILE[0]
    assert f"ValueError: {HOSTILE[1]}" in page["#errors"].text
    assert "npu:0 (simulated)" in page["#devices"].text
    for name in *HOSTILE[:4], *HOSTILE[5:7], "\\x1b[2Jline\\nbreak\\x00\\u2028\\u202e\\udc80":
        assert name in page["#critical"].text
        assert name.strip("<>") in page["#functions"].text
    page["#find"].send_keys("onerror", Keys.ENTER)
    assert page["#details"].text.startswith(HOSTILE[1])
    assert page.js("[document.scripts.length, document.images.length, document.images[0].naturalWidth > 0]") == [
        2,
        1,
        True,
    ]
    assert page.js("document.documentElement.scrollWidth <= innerWidth")
    page.check_quiet()


def test_a_hundred_thousand_tasks(browser, dot_program, tmp_path):
    g, count = tg.Graph(), 100_000
    g.add_many(nothing, count, edges=(np.arange(count - 100), np.arange(100, count)))
    with helpers.cpu(trace=True) as rt:
        path = rt.run(g).report(tmp_path / "report.html")
    assert path.stat().st_size < 100 * count
    page = Page(browser, path)
    assert page.js("placeOfTask.size") == count
    assert page.js("document.querySelectorAll('*').length") < 400
    page.js("(window.rectangles = 0, pen.fillRect = () => rectangles++, draw())")
    assert 100 < page.js("rectangles") < page.js("width * data.rows.length")
    page["#find"].send_keys("#77777", Keys.ENTER)
    assert page["#details"].text.startswith("nothing#77777 · ")
    assert page["#details"].text.endswith("after nothing#77677")
    page.check_quiet()


@pytest.mark.parametrize(("trace", "tasks", "says"), [(False, 1, "need a Runtime(trace=True)"), (True, 0, "0 tasks")])
def test_untraced_and_empty_runs(browser, tmp_path, trace, tasks, says):
    g = tg.Graph()
    g.add_many(nothing, tasks)
    with helpers.cpu(trace=trace) as rt:
        page = Page(browser, rt.run(g).report(str(tmp_path / "report.html")))
    assert says in page["body"].text
    page.check_quiet()


def test_without_graphviz_the_page_says_so(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    text = write_report(record([cpu("<b>", 0, 10)]), tmp_path / "report.html").read_text(encoding="utf-8")
    assert "Install Graphviz" in text
    assert "label=&quot;&lt;b&gt;" in text
