"use strict";
// The zoomable timeline. A frame costs one pass over the spans in view, and at most one rectangle for each pixel.

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const canvas = byId("canvas");
const pen = canvas.getContext("2d");
const [GUTTER, AXIS] = [118, 20];
// A canvas can be only so tall, so hundreds of rows get thinner, and lose their text.
const ROW = Math.max(3, Math.min(20, Math.floor(8000 / data.rows.length)));
const [HEADING, COUNTER, HAS_TEXT] = [ROW + 4, ROW + 6, ROW >= 10];
const SHORTEST_VIEW = 50; // nanoseconds
const whole = Math.max(data.length, SHORTEST_VIEW);
const lowerNames = data.names.map((name) => name.toLowerCase());
const placeOfTask = new Map();

let [from, to] = [0, whole];
let [width, height] = [0, AXIS];
let matches = null; // by name, during a search
let selected = null; // as {row, index}
let drag = null;
let pending = false;

for (const row of data.rows) {
  row.top = height;
  height += row.height = row.heading !== undefined ? HEADING : row.level ? COUNTER : ROW;
  if (row.level) row.peak = row.level.reduce((a, b) => Math.max(a, b), 1);
  if (row.task && !row.critical) row.task.forEach((task, index) => placeOfTask.set(task, { row, index }));
}
placeOfTask.delete(-1);

const xOf = (time) => GUTTER + ((time - from) / (to - from)) * (width - GUTTER);
const timeOf = (x) => from + ((x - GUTTER) / (width - GUTTER)) * (to - from);
const endOf = ({ row, index }) => row.start[index] + row.length[index];

function unitOf(ns) {
  return [[1e9, "s"], [1e6, "ms"], [1e3, "µs"]].find(([scale]) => ns >= scale) ?? [1, "ns"];
}

function duration(ns) {
  const [scale, unit] = unitOf(ns);
  return `${+(ns / scale).toPrecision(3)} ${unit}`;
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
  canvas.style.height = `${height}px`;
  width = Math.max(canvas.clientWidth, GUTTER + 10);
  [canvas.width, canvas.height] = [width * devicePixelRatio, height * devicePixelRatio];
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.textBaseline = "middle";
  pen.font = "11px system-ui, sans-serif";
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
  if (selected) drawSelection(ink);
  byId("window").textContent = `Showing ${duration(to - from)}`;
}

function drawAxis(faint, rule) {
  const rough = ((to - from) / (width - GUTTER)) * 110;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = Math.max([1, 2, 5, 10].find((n) => n * power >= rough) * power, 1);
  const [scale, unit] = unitOf(to);
  const digits = Math.max(0, Math.ceil(Math.log10(scale / step) - 1e-9));
  for (let time = Math.ceil(from / step) * step; time <= to; time += step) {
    const [x, text] = [Math.round(xOf(time)), `${(time / scale).toFixed(digits)} ${unit}`];
    pen.fillStyle = rule;
    pen.fillRect(x, 4, 1, height);
    pen.fillStyle = faint;
    if (x + 4 + pen.measureText(text).width <= width) pen.fillText(text, x + 4, 9);
  }
}

function drawSpans(row) {
  let [painted, paintedMatch] = [0, 0]; // the pixels up to here are done; a match may still paint over others
  for (let i = Math.max(lastBefore(row.start, from), 0); i < row.start.length && row.start[i] <= to; i++) {
    const [start, end] = [xOf(row.start[i]), xOf(row.start[i] + row.length[i])];
    const [name, colour] = data.legend[row.colour[i]];
    const urgent = matches ? matches[row.name[i]] : name === "failed";
    const left = Math.max(Math.floor(start), GUTTER, urgent ? paintedMatch : painted);
    const right = Math.min(Math.max(Math.round(end), Math.floor(start) + (urgent ? 2 : 1)), width);
    if (right <= left) continue;
    painted = Math.max(painted, right);
    if (urgent) paintedMatch = right;
    pen.globalAlpha = matches && !urgent ? 0.15 : 1;
    pen.fillStyle = colour;
    pen.fillRect(left, row.top + 1, right - left - (right - left > 3 ? 1 : 0), ROW - 2);
    if (HAS_TEXT && right - left > 36) drawName(data.names[row.name[i]], left + 4, row.top + ROW / 2, right - left - 8);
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

function describe({ row, index }) {
  if (row.level) return [`${row.label}: ${amount(row, row.level[index])}`];
  const [task, kind] = [row.task[index], data.legend[row.colour[index]][0]];
  const bytes = row.bytes?.[index] ? ` of ${size(row.bytes[index])}` : "";
  const lines = [data.names[row.name[index]]];
  lines.push(`${kind}${bytes}: ${duration(row.length[index])}, from ${duration(row.start[index])}`);
  if (task >= 0) {
    const cause = placeOfTask.get(data.releasedBy[task]);
    const after = cause ? data.names[cause.row.name[cause.index]] : "the start of the run";
    lines.push(`waited ${duration(data.waited[task])} after ${after}`);
    if (data.notes[task]) lines.push(data.notes[task]);
  }
  return lines;
}

function select(place) {
  selected = place?.row.level ? null : place;
  if (selected) byId("details").textContent = describe(selected).join(" · ");
  redraw();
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
let nextResult = 0;

byId("find").addEventListener("input", ({ target }) => {
  const wanted = target.value.toLowerCase();
  matches = wanted ? lowerNames.map((name) => name.includes(wanted)) : null;
  results = matches ? [...placeOfTask.values()].filter(({ row, index }) => matches[row.name[index]]) : [];
  results.sort((a, b) => a.row.start[a.index] - b.row.start[b.index]);
  nextResult = 0;
  const hint = results.length ? "; Enter goes to the next" : "";
  byId("found").textContent = matches ? `${results.length.toLocaleString("en")} found${hint}` : "";
  redraw();
});
byId("find").addEventListener("keydown", ({ key }) => {
  if (key !== "Enter" || !results.length) return;
  const place = results[nextResult++ % results.length];
  frame(place.row.start[place.index] - place.row.length[place.index], endOf(place) + place.row.length[place.index]);
  select(place);
});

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
canvas.addEventListener("keydown", (event) => {
  const shift = { ArrowLeft: -0.2, a: -0.2, ArrowRight: 0.2, d: 0.2 }[event.key];
  const factor = { "+": 0.5, "=": 0.5, w: 0.5, "-": 2, s: 2 }[event.key];
  if (event.ctrlKey || event.metaKey || event.altKey || !(shift || factor)) return;
  if (shift) view(from + shift * (to - from), to - from);
  else zoom(factor);
  event.preventDefault();
});
byId("in").addEventListener("click", () => zoom(0.5));
byId("out").addEventListener("click", () => zoom(2));
byId("all").addEventListener("click", () => view(0, whole));
for (const button of document.querySelectorAll("button[data-from]")) {
  button.addEventListener("click", () => {
    frame(+button.dataset.from, +button.dataset.to);
    byId("timeline").scrollIntoView({ block: "nearest" });
  });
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
