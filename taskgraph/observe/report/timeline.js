"use strict";
// The zoomable timeline. A frame costs one pass over the spans in view, and at most one rectangle for each pixel.

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const canvas = byId("canvas");
const [pen, axisPen] = [canvas, byId("axis")].map((each) => each.getContext("2d"));
const [GUTTER, AXIS] = [118, 20];
// A canvas can be only so tall, so hundreds of rows get thinner, and lose their text.
const ROW = Math.max(3, Math.min(20, Math.floor(8000 / data.rows.length)));
const [HEADING, COUNTER, HAS_TEXT] = [ROW + 4, ROW + 6, ROW >= 10];
const SHORTEST_VIEW = 50; // nanoseconds
const whole = Math.max(data.length, SHORTEST_VIEW);
const lowerNames = data.names.map((name) => name.toLowerCase());
// A place is a span, as {row, index}, or a task that has no span, as {task, name, state}.
const placeOfTask = new Map();
const ranges = []; // the places of tg.span's ranges

let [from, to] = [0, whole];
let [width, height] = [0, 0];
let matches = null; // by name, during a search
let selected = null; // a place
let stretch = null; // what some advice is about, as {start, end, title}
let drag = null;
let pending = false;

for (const row of data.rows) {
  row.top = height;
  height += row.height = row.heading !== undefined ? HEADING : row.level ? COUNTER : ROW;
  if (row.level) row.peak = row.level.reduce((a, b) => Math.max(a, b), 0);
  if (!row.task || row.critical) continue;
  row.task.forEach((task, index) => {
    if (task >= 0) placeOfTask.set(task, { row, index });
    else if (row.colour[index] === data.rangeColour) ranges.push({ row, index });
  });
}
const absentTasks = new Map(data.absent.map(([task, name, state]) => [task, { task, name, state }]));

const xOf = (time) => GUTTER + ((time - from) / (to - from)) * (width - GUTTER);
const timeOf = (x) => from + ((x - GUTTER) / (width - GUTTER)) * (to - from);
const endOf = ({ row, index }) => row.start[index] + row.length[index];
const nameOf = (place) => (place.row ? place.row.name[place.index] : place.name);

function shortName(number) {
  const name = data.names[number];
  if (name.length <= 160) return name;
  const letters = Array.from(name);
  return letters.length <= 160 ? name : `${letters.slice(0, 128).join("")}…${letters.slice(-31).join("")}`;
}

function unitOf(ns) {
  return [[1e9, "s"], [1e6, "ms"], [1e3, "µs"]].find(([scale]) => ns >= scale) ?? [1, "ns"];
}

function duration(ns) {
  const [scale, unit] = unitOf(ns);
  return `${+(ns / scale).toPrecision(3)} ${unit}`;
}

/** A time in the run, with enough digits to place something that is `length` long, and any pixel of the view. */
function instant(ns, length) {
  const [scale, unit] = unitOf(ns);
  const finest = Math.max(Math.min(length / 10, (to - from) / 1000), 1);
  return `${+(ns / scale).toFixed(Math.max(0, Math.ceil(Math.log10(scale / finest) - 1e-9)))} ${unit}`;
}

function size(bytes) {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), 4);
  return `${+(bytes / 1024 ** power).toFixed(1)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

const amount = (row, level) => (row.unit === "bytes" ? size(level) : level.toLocaleString("en"));

/** The last index whose start is at or before `time`, or -1. */
function lastBefore(starts, time) {
  let [low, high] = [0, starts.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (starts[middle] <= time) low = middle + 1;
    else high = middle;
  }
  return low - 1;
}

function draw() {
  const style = getComputedStyle(canvas);
  const [ink, faint, rule, accent] = ["ink", "faint", "rule", "accent"].map((n) => style.getPropertyValue(`--${n}`));
  width = Math.max(canvas.clientWidth, GUTTER + 10);
  clear(pen, height);
  clear(axisPen, AXIS);
  if (stretch) drawStretch(accent);
  drawAxis(faint, rule);
  for (const row of data.rows) {
    const middle = row.top + row.height / 2;
    if (row.heading !== undefined) {
      pen.fillStyle = rule;
      pen.fillRect(0, row.top + 3, width, 1);
      pen.fillStyle = ink;
      pen.font = "600 12px system-ui, sans-serif";
      pen.fillText(row.heading, 0, middle + 3);
      pen.font = "11px system-ui, sans-serif";
      continue;
    }
    pen.fillStyle = row.critical ? accent : faint;
    const label = row.level ? `${row.label} ≤ ${amount(row, row.peak)}` : row.label;
    if (HAS_TEXT) pen.fillText(label, row.critical ? 0 : 8, middle, GUTTER - 12);
    if (row.level) drawCounter(row, faint);
    else drawSpans(row);
  }
  if (selected?.row) drawSelection(ink);
  byId("window").textContent = `Showing ${duration(to - from)}`;
}

function clear(context, tall) {
  context.canvas.style.height = `${tall}px`;
  [context.canvas.width, context.canvas.height] = [width * devicePixelRatio, tall * devicePixelRatio];
  context.scale(devicePixelRatio, devicePixelRatio);
  context.textBaseline = "middle";
  context.font = "11px system-ui, sans-serif";
}

function drawStretch(colour) {
  const [left, right] = [Math.max(xOf(stretch.start), GUTTER), Math.min(xOf(stretch.end), width)];
  [pen.fillStyle, pen.globalAlpha] = [colour, 0.12];
  pen.fillRect(left, 0, Math.max(right - left, 0), height);
  pen.globalAlpha = 1;
}

function drawAxis(faint, rule) {
  const rough = ((to - from) / (width - GUTTER)) * 110;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = Math.max([1, 2, 5, 10].find((n) => n * power >= rough) * power, 1);
  const [scale, unit] = unitOf(to);
  const digits = Math.max(0, Math.ceil(Math.log10(scale / step) - 1e-9));
  for (let time = Math.ceil(from / step) * step; time <= to; time += step) {
    const [x, text] = [Math.round(xOf(time)), `${(time / scale).toFixed(digits)} ${unit}`];
    pen.fillStyle = axisPen.fillStyle = rule;
    pen.fillRect(x, 0, 1, height);
    axisPen.fillRect(x, 4, 1, AXIS);
    axisPen.fillStyle = faint;
    if (x + 4 + axisPen.measureText(text).width <= width) axisPen.fillText(text, x + 4, 9);
  }
}

function drawSpans(row) {
  let [painted, paintedMatch] = [0, 0]; // the pixels up to here are done; a match may still paint over others
  for (let i = Math.max(lastBefore(row.start, from), 0); i < row.start.length && row.start[i] <= to; i++) {
    const [start, end] = [xOf(row.start[i]), xOf(row.start[i] + row.length[i])];
    const urgent = matches ? matches[row.name[i]] : row.colour[i] === data.failedColour;
    const left = Math.max(Math.floor(start), GUTTER, urgent ? paintedMatch : painted);
    const right = Math.min(Math.max(Math.round(end), Math.floor(start) + (urgent ? 2 : 1)), width);
    if (right <= left) continue;
    painted = Math.max(painted, right);
    if (urgent) paintedMatch = right;
    pen.globalAlpha = matches && !urgent ? 0.15 : 1;
    pen.fillStyle = data.legend[row.colour[i]][1];
    pen.fillRect(left, row.top + 1, right - left - (right - left > 3 ? 1 : 0), ROW - 2);
    if (HAS_TEXT && right - left > 36) drawName(shortName(row.name[i]), left + 4, row.top + ROW / 2, right - left - 8);
  }
  pen.globalAlpha = 1;
}

function drawName(name, x, y, room) {
  let [letters, text] = [Array.from(name), name];
  for (let needed; letters.length > 1 && (needed = pen.measureText(text).width) > room; ) {
    letters = letters.slice(0, Math.min(letters.length - 1, Math.floor((letters.length * room) / needed)));
    text = `${letters.join("")}…`;
  }
  pen.fillStyle = "#10151c";
  pen.fillText(text, x, y + 0.5);
}

function drawCounter(row, colour) {
  pen.fillStyle = colour;
  pen.globalAlpha = 0.4;
  let i = lastBefore(row.start, from);
  for (let x = GUTTER; x < width; x++) {
    let level = row.level[i] ?? 0; // the highest within this pixel
    for (const end = timeOf(x + 1); row.start[i + 1] < end; ) level = Math.max(level, row.level[++i]);
    const tall = level && Math.max(1, (level / row.peak) * (COUNTER - 5));
    pen.fillRect(x, row.top + COUNTER - 1 - tall, 1, tall);
  }
  pen.globalAlpha = 1;
}

function drawSelection(colour) {
  const { row, index } = selected;
  const clamp = (time) => Math.min(Math.max(xOf(time), -1e4), 1e5);
  const [left, cause] = [clamp(row.start[index]), placeOfTask.get(data.releasedBy[row.task[index]])];
  pen.save();
  pen.beginPath();
  pen.rect(GUTTER, 0, width, height);
  pen.clip();
  [pen.strokeStyle, pen.lineWidth] = [colour, 1.5];
  pen.strokeRect(left, row.top + 1, Math.max(clamp(endOf(selected)) - left, 2), ROW - 2);
  if (cause) {
    pen.beginPath();
    pen.arc(clamp(endOf(cause)), cause.row.top + ROW / 2, 2, 0, 2 * Math.PI);
    pen.lineTo(left, row.top + ROW / 2);
    pen.stroke();
  }
  pen.restore();
}

function redraw() {
  if (pending) return;
  pending = true;
  requestAnimationFrame(() => {
    pending = false;
    draw();
  });
}

function view(start, length) {
  length = Math.min(Math.max(length, SHORTEST_VIEW), whole);
  from = Math.min(Math.max(start, 0), whole - length);
  to = from + length;
  showDetails();
  redraw();
}

function zoom(factor, about = (from + to) / 2) {
  const length = Math.min(Math.max((to - from) * factor, SHORTEST_VIEW), whole);
  view(about - ((about - from) * length) / (to - from), length);
}

function frame(start, end) {
  const length = Math.max((end - start) * 1.3, SHORTEST_VIEW);
  view((start + end - length) / 2, length);
}

/** What is under the pointer, or within two pixels of it. */
function hit({ offsetX: x, offsetY: y }) {
  const row = data.rows.find((each) => y >= each.top && y < each.top + each.height);
  if (!row?.start || x < GUTTER) return null;
  const index = lastBefore(row.start, timeOf(x));
  if (index >= 0 && (row.level || xOf(endOf({ row, index })) >= x - 2)) return { row, index };
  return !row.level && xOf(row.start[index + 1]) <= x + 2 ? { row, index: index + 1 } : null;
}

function describe(place) {
  const { row, index } = place;
  if (!row) return [shortName(place.name), `${place.state}, with no span`, data.notes[place.task]].filter(Boolean);
  if (row.level) return [`${row.label}: ${amount(row, row.level[index])}`];
  const [task, kind, length] = [row.task[index], data.legend[row.colour[index]][0], row.length[index]];
  const bytes = row.bytes?.[index] ? ` of ${size(row.bytes[index])}` : "";
  const lines = [shortName(nameOf(place))];
  lines.push(`${kind}${bytes}: ${duration(length)}, from ${instant(row.start[index], length)}`);
  if (task >= 0) {
    const cause = placeOfTask.get(data.releasedBy[task]);
    const after = cause ? shortName(nameOf(cause)) : "the start of the run";
    lines.push(`waited ${duration(data.waited[task])} after ${after}`);
    if (data.notes[task]) lines.push(data.notes[task]);
  }
  return lines;
}

function showDetails() {
  let lines = selected ? describe(selected) : [];
  if (stretch) {
    const length = stretch.end - stretch.start;
    lines = [stretch.title, `the shaded ${duration(length)}, from ${instant(stretch.start, length)}`];
  }
  const [details, text] = [byId("details"), lines.join(" · ")];
  if (details.textContent !== text) details.textContent = text; // or a screen reader would repeat it
}

function select(place, about = null) {
  [selected, stretch] = [place?.row?.level ? null : place, about];
  showDetails();
  redraw();
}

/** Scrolls the page, if need be, until the bar and this row are both in view, with as much of the rest as fits. */
function reveal(row = data.rows[0]) {
  const [top, bar] = [canvas.getBoundingClientRect().top, byId("bar").offsetHeight];
  if (top + row.top >= bar && top + row.top + Math.min(4 * ROW, height - row.top) <= innerHeight) return;
  const room = innerHeight - bar;
  const above = Math.max(0, Math.min(row.top - room / 2, height - room)); // the part of the canvas to scroll past
  scrollBy(0, top + above - bar);
}

function goTo(place) {
  if (place.row) {
    const length = place.row.length[place.index];
    frame(place.row.start[place.index] - length, endOf(place) + length);
  }
  select(place);
  reveal(place.row);
}

function showTip(event) {
  const [tip, place] = [byId("tip"), drag ? null : hit(event)];
  tip.hidden = !place;
  if (!place) return;
  tip.textContent = describe(place).join("\n");
  tip.style.left = "0";
  tip.style.left = `${Math.max(0, Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 20))}px`;
  tip.style.top = `${Math.min(event.clientY + 14, innerHeight - tip.offsetHeight - 4)}px`;
}

let results = [];
let current = -1; // among the results

function search() {
  const wanted = byId("find").value.trim().toLowerCase();
  const matching = (places) => (matches ? [...places].filter((place) => matches[nameOf(place)]) : []);
  matches = wanted ? lowerNames.map((name) => name.includes(wanted)) : null;
  results = matching(placeOfTask.values()).concat(matching(ranges));
  results.sort((a, b) => a.row.start[a.index] - b.row.start[b.index]);
  results = results.concat(matching(absentTasks.values()));
  current = -1;
  const hint = results.length ? "; Enter goes to the first" : "";
  byId("found").textContent = matches ? `${results.length.toLocaleString("en")} found${hint}` : "";
  byId("previous").disabled = byId("next").disabled = !results.length;
  redraw();
}

function stepThroughResults(step) {
  if (!results.length) return;
  current = (Math.max(current, step < 0 ? 0 : -1) + step + results.length) % results.length;
  byId("found").textContent = `${(current + 1).toLocaleString("en")} of ${results.length.toLocaleString("en")}`;
  goTo(results[current]);
}

byId("find").addEventListener("input", search);
byId("find").addEventListener("keydown", ({ key, shiftKey, target }) => {
  if (key === "Enter") stepThroughResults(shiftKey ? -1 : 1);
  if (key === "Escape") target.blur(); // so that the keys below reach the timeline
});
byId("previous").addEventListener("click", () => stepThroughResults(-1));
byId("next").addEventListener("click", () => stepThroughResults(1));

canvas.addEventListener("pointerdown", (event) => {
  drag = { x: event.offsetX, from, moved: false };
  canvas.setPointerCapture(event.pointerId);
});
canvas.addEventListener("pointermove", (event) => {
  if (drag && (drag.moved ||= Math.abs(event.offsetX - drag.x) > 3)) {
    view(drag.from + timeOf(drag.x) - timeOf(event.offsetX), to - from);
  }
  showTip(event);
});
canvas.addEventListener("pointerup", (event) => {
  if (drag && !drag.moved) select(hit(event));
  drag = null;
});
canvas.addEventListener("pointercancel", () => (drag = null));
canvas.addEventListener("pointerleave", () => (byId("tip").hidden = true));
canvas.addEventListener("dblclick", (event) => zoom(0.25, timeOf(event.offsetX)));
canvas.addEventListener("wheel", (event) => {
  const factor = Math.exp(Math.max(-50, Math.min(50, event.deltaY)) / 80);
  if (event.ctrlKey || event.metaKey) zoom(factor, timeOf(event.offsetX));
  else if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) view(timeOf(GUTTER + event.deltaX), to - from);
  else return; // the page scrolls
  event.preventDefault();
}, { passive: false });
addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.target === byId("find")) return;
  const shift = { ArrowLeft: -0.2, a: -0.2, ArrowRight: 0.2, d: 0.2 }[event.key];
  const factor = { "+": 0.5, "=": 0.5, w: 0.5, "-": 2, s: 2 }[event.key];
  const { top, bottom } = canvas.getBoundingClientRect();
  if (event.key === "/") {
    if (top >= innerHeight || bottom <= byId("bar").offsetHeight) reveal();
    byId("find").focus();
    byId("find").select();
  } else if (top >= innerHeight || bottom <= 0) return; // the arrows may be meant for a wide table or the picture
  else if (shift) view(from + shift * (to - from), to - from);
  else if (factor) zoom(factor);
  else return;
  event.preventDefault();
});
byId("in").addEventListener("click", () => zoom(0.5));
byId("out").addEventListener("click", () => zoom(2));
byId("all").addEventListener("click", () => view(0, whole));
for (const button of document.querySelectorAll("button[data-from]")) {
  const [start, end, { title, device }] = [+button.dataset.from, +button.dataset.to, button.dataset];
  button.addEventListener("click", () => {
    frame(start, end);
    select(null, { start, end, title });
    reveal(data.rows.find((row) => row.device === device));
  });
}
for (const button of document.querySelectorAll("button[data-task]")) {
  const task = +button.dataset.task;
  button.addEventListener("click", () => goTo(placeOfTask.get(task) ?? absentTasks.get(task)));
}
addEventListener("resize", redraw);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redraw);

for (const [name, colour] of data.legend) {
  const [item, swatch] = [document.createElement("span"), document.createElement("i")];
  swatch.style.background = colour;
  item.append(swatch, name);
  byId("legend").append(item);
}
draw();
