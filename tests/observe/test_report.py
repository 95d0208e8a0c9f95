import io
import time

import numpy as np
import pytest
from PIL import Image
from selenium.webdriver import ActionChains, Keys

import taskgraph as tg
from executors import CPUExecutor, NPUExecutor
from taskgraph.observe.report import write_report
from tests import helpers
from tests.helpers import Gate, nothing, throw
from tests.observe.made_up import CPU, HOSTILE, MS, NPU, US, cpu, npu, record


class Page:
    def __init__(self, browser, path):
        self.browser = browser
        size = {"width": 1280, "height": 800, "deviceScaleFactor": 1, "mobile": False}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
        self.set_scheme("light")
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
        return ActionChains(self.browser, duration=0).move_to_element_with_offset(self["#canvas"], int(x), int(y))

    def colour(self, share, lane):
        y = f"data.rows.find((row) => row.label == '{lane}').top + 3"
        return self.js(f"[...pen.getImageData(GUTTER + {share} * (width - GUTTER), {y}, 1, 1).data]")

    def set_scheme(self, scheme):
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})

    def press(self, *keys):
        """Wherever the focus is. Unlike an element's `send_keys`, this scrolls nothing into view."""
        ActionChains(self.browser, duration=0).send_keys(*keys).perform()

    def find(self, text):
        self.press(Keys.ESCAPE, "/", text, Keys.ENTER)
        return self["#found"].text, self["#details"].text

    def shows(self, y):
        """Whether that height of the canvas is on screen and uncovered, and the search and the details are too."""
        on_canvas = f"document.elementFromPoint(640, canvas.getBoundingClientRect().top + {y}) == canvas"
        boxes = "['find', 'details'].map((id) => byId(id).getBoundingClientRect())"
        return self.js(f"{on_canvas} && {boxes}.every((box) => box.top >= 0 && box.bottom <= innerHeight)")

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
    page["#canvas"].send_keys("-")
    assert page.js("[from, to]") == [0, 100 * MS]
    page.js("canvas.dispatchEvent(new WheelEvent('wheel', {deltaY: -100}))")  # that scrolls the page
    assert page.js("to - from") == 100 * MS
    page.js("canvas.dispatchEvent(new WheelEvent('wheel', {deltaY: -100, ctrlKey: true}))")
    assert page.js("to - from") < 60 * MS
    page["#critical button"].click()
    assert page.js("[from, to]") == [0, 100 * MS]
    assert page["#details"].text.startswith("first · ")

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


def read_header(rows):
    try:
        return {}["magic"]
    except KeyError as error:
        raise ValueError("\n".join(f"row {row} is bad" for row in range(rows))) from error


@tg.op(out=lambda x: x)
def refused(x: tg.In, out: tg.Out):
    out[...] = x


refused.register("npu", lambda x, out: throw(RuntimeError("the device says no")))


def rows_of(page, section):
    return page.js(
        f"[...document.querySelectorAll('#{section} tbody tr')].map((r) => [...r.cells].map(c => c.innerText))"
    )


@pytest.mark.parametrize("trace", [True, False])
def test_a_failed_runs_page(browser, tmp_path, trace):
    g = tg.Graph()
    g.add(nothing, g.add(nothing, g.add(read_header, 500, name="header"), name="format"), name="publish")
    g.add(refused, np.ones(4, np.float32), on="npu", name="on the device")
    g.add_many(lambda i: throw(OSError(f"no file {i}")), 30)
    with tg.Runtime(CPUExecutor(threads=1), NPUExecutor(), trace=trace) as rt:
        run = rt.submit(g, keep_going=True)
    page = Page(browser, run.report(tmp_path / "report.html"))

    errors = dict(
        page.js("[...document.querySelectorAll('.error')].map((e) => [e.innerText.split(':')[0], e.textContent])")
    )
    assert errors.keys() == {"ValueError", "RuntimeError", "OSError"}
    for part in (
        "in task 'header' on cpu:0, added at",
        "caused by KeyError: 'magic'",
        'in read_header\n    return {}["magic"]',
        "row 29 is bad\n… 440 lines left out …\nrow 470 is bad",
    ):
        assert part in errors["ValueError"]
    assert "And 29 more errors like it" in errors["OSError"]

    rows = rows_of(page, "unfinished")
    assert rows[0] == ["header", "failed", "ValueError: row 0 is bad"]
    assert rows[1] == ["on the device", "failed", "RuntimeError: the device says no"]
    assert rows[12:] == [[name, "skipped", "It needs 'header', which failed."] for name in ("format", "publish")]
    assert "And 20 more failed." in page["#unfinished"].text
    if trace:
        assert page.find("publ") == ("1 of 1", "publish · skipped, with no span · It needs 'header', which failed.")
        assert page.find("on the dev")[1].endswith("RuntimeError: the device says no")
        page.js("document.querySelector('#unfinished button').click()")
        assert page["#details"].text.startswith("header · failed: ") and page.shows("selected.row.top + 10")
    page.check_quiet()


def test_cancelled_tasks_and_failed_continuations_are_listed(browser, tmp_path):
    g, gate = tg.Graph(), Gate()
    g.add(nothing, g.add(lambda: tg.Graph().add(throw, OSError("inside"), name="inner"), name="outer"), name="after")
    stopped = tg.Graph()
    stopped.add(nothing, stopped.add(gate), name="late")
    with helpers.cpu(trace=True) as rt:
        failed, cancelled = rt.submit(g, keep_going=True), rt.submit(stopped)
        gate.reached()
        cancelled.cancel()
        gate.open()
    assert rows_of(Page(browser, failed.report(tmp_path / "failed.html")), "unfinished") == [
        ["outer", "failed", "The graph that it continued as failed."],
        ["inner", "failed", "OSError: inside"],
        ["after", "skipped", "It needs 'inner', which failed."],
    ]
    page = Page(browser, cancelled.report(tmp_path / "cancelled.html"))
    assert rows_of(page, "unfinished") == [["late", "cancelled", "The run was stopped first."]]


def test_searches_and_links_scroll_to_what_they_find(browser, tmp_path):
    long_name = "x" * 300 + "needle" + "y" * 300
    spans = [cpu(f"tile {worker}", worker * MS, 900 * MS, worker) for worker in range(100) if worker % 9]
    spans += [cpu(f"match {n}", 1234567 * US + n * 700, 1234567 * US + n * 700 + 300, 99 - 9 * n) for n in range(12)]
    spans += [cpu("decoding", 2 * MS, 3 * MS, 1)._replace(kind="range"), npu(long_name, 1200 * MS, 1201 * MS)]
    page = Page(browser, write_report(record(spans, devices=[CPU._replace(slots=100), NPU]), tmp_path / "report.html"))
    assert page.js("height > 2 * innerHeight")

    found, details = page.find("MATCH")
    assert (found, details.split(" · ")[0]) == ("1 of 12", "match 0") and page.shows("selected.row.top + 10")
    for number in range(2, 13):
        page.press(Keys.ENTER)
        assert page["#found"].text == f"{number} of 12" and page.shows("selected.row.top + 10")
    assert "300 ns, from 1.2345747 s" in page["#details"].text
    page.press(Keys.ENTER)
    ActionChains(browser).key_down(Keys.SHIFT).send_keys(Keys.ENTER).key_up(Keys.SHIFT).perform()
    assert page["#found"].text == "12 of 12"

    assert page.find("needle")[0] == "1 of 1" and page.shows("selected.row.top + 10")
    assert page.find("decod")[1].startswith("decoding · tg.span: 1 ms") and page.shows("selected.row.top + 10")
    assert page.find("absent")[0] == "0 found"

    page["#advice button[data-device='npu:0']"].click()
    assert page["#details"].text.startswith("Work waited for npu:0")
    assert page.shows("data.rows.find((row) => row.device == 'npu:0').top + 30")
    page["#critical button"].click()
    assert page["#details"].text.startswith("tile 1 · ") and page.shows("selected.row.top + 10")

    page["#all"].click()  # the keys work with the focus elsewhere, but not while a name is being typed
    page.press("+", Keys.ARROW_LEFT, "/", "s-")
    assert page.js("[from / whole, to / whole]") == pytest.approx([0.15, 0.65])
    page.check_quiet()


def test_long_names_and_a_wide_picture_fit_and_the_picture_goes_dark(browser, dot_program, tmp_path):
    spans = [cpu(f"{'W' * 70}{number}", number * MS, (number + 1) * MS) for number in range(8)]
    page = Page(browser, write_report(record(spans), tmp_path / "report.html"))
    overflowing = "[...document.querySelectorAll('.scroll')].filter((e) => e.scrollWidth > e.clientWidth).length"
    assert page.js(overflowing) == 0

    def brightness():
        return np.asarray(Image.open(io.BytesIO(page["#graph img"].screenshot_as_png)).convert("L")).mean()

    assert brightness() > 180
    page.set_scheme("dark")
    assert brightness() < 90
    page["#full"].click()
    assert page.js(overflowing) == 1
