"use strict";
// Text from the trace reaches the page only through textContent.

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const map = unpack(JSON.parse(byId("map-data").textContent));

const MARGIN = { left: 76, right: 40, top: 22, bottom: 26 };
const STREAM_COLOURS = [
  [66, 121, 189], [233, 143, 42], [74, 160, 108], [160, 108, 196], [70, 180, 196],
  [214, 112, 160], [176, 166, 48], [150, 112, 88], [126, 138, 152], [110, 96, 214],
];
const [LIVE, PENDING, COMMITTED, WAITS, STALLS, RECORDED] = [0, 1, 2, 3, 4, 5];
const { start: begins = 0, reserved = null, failure: refused = null } = data.recorded ?? {};
data.points.forEach((point, at) => point.push(reserved?.[at] ?? 0));
const [WAITED, STALLED] = [1, 2];

// Row r fills the time from r - 1 to r.
const whole = { from: 0, to: Math.max(data.rows, 1), low: 0, high: Math.max(map.height, 256) };
let view = whole;

function unpack({ spans, boxes: flat }) {
  const boxes = [];
  let from = -1;
  let height = 0;
  for (let at = 0; at < flat.length; at += 5) {
    from += flat[at];
    const low = flat[at + 2] * 256;
    const high = low + flat[at + 3] * 256;
    boxes.push({ from, to: from + flat[at + 1], low, high, stream: flat[at + 4] >> 2, marks: flat[at + 4] & 3 });
    height = Math.max(height, high);
  }
  return { spans, boxes, height };
}

const count = (number) => number.toLocaleString("en-US");
const theme = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
const streamColour = (stream) => STREAM_COLOURS[stream % STREAM_COLOURS.length];
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

function bytes(size, digits = 2) {
  const power = clamp(Math.floor(Math.log2(size) / 10), 0, 5);
  return `${+(size / 1024 ** power).toFixed(digits)} ${["B", "KiB", "MiB", "GiB", "TiB", "PiB"][power]}`;
}

function add(parent, tag, text = "") {
  const child = parent.appendChild(document.createElement(tag));
  child.textContent = text;
  return child;
}

function addKey(parent, symbol, colour, label) {
  add(parent, "i", symbol).style.color = colour;
  parent.append(label);
}

// One picture: a canvas, and the scales between its pixels and the data.
class Plot {
  constructor(canvas, low, high) {
    Object.assign(this, { canvas, low, high, pen: canvas.getContext("2d") });
    this.width = Math.max(canvas.clientWidth - MARGIN.left - MARGIN.right, 1);
    this.height = canvas.clientHeight - MARGIN.top - MARGIN.bottom;
  }

  x(time) { return MARGIN.left + ((time - view.from) / (view.to - view.from)) * this.width; }
  y(value) { return MARGIN.top + ((this.high - value) / (this.high - this.low)) * this.height; }
  timeAt(x) { return view.from + clamp((x - MARGIN.left) / this.width, 0, 1) * (view.to - view.from); }
  valueAt(y) { return this.high - clamp((y - MARGIN.top) / this.height, 0, 1) * (this.high - this.low); }

  clear() {
    this.canvas.width = this.canvas.clientWidth * devicePixelRatio;
    this.canvas.height = this.canvas.clientHeight * devicePixelRatio;
    this.pen.scale(devicePixelRatio, devicePixelRatio);
    this.pen.font = "12px system-ui, sans-serif";
    const step = 2 ** Math.max(Math.ceil(Math.log2((this.high - this.low) / 8)), 0);
    const digits = clamp(Math.ceil(Math.log10(this.high / step)) + 1, 2, 5);
    for (let value = Math.ceil(this.low / step) * step; value <= this.high; value += step) {
      this.line(MARGIN.left, this.y(value), MARGIN.left + this.width, this.y(value), "rule");
      this.text(bytes(value, digits), MARGIN.left - 6, this.y(value) + 4, "right");
    }
    const least = Math.max(((view.to - view.from) * 90) / this.width, 1);
    const power = 10 ** Math.floor(Math.log10(least));
    const rows = [1, 2, 5, 10].find((factor) => factor * power >= least) * power;
    const base = MARGIN.top + this.height;
    for (let row = Math.ceil(view.from / rows) * rows; row <= view.to; row += rows) {
      this.line(this.x(row), base, this.x(row), base + 4, "faint");
      this.text(count(row), this.x(row), base + 18, "center");
    }
  }

  line(x0, y0, x1, y1, colour, dashes = []) {
    this.pen.strokeStyle = theme(colour);
    this.pen.setLineDash(dashes);
    this.pen.beginPath();
    this.pen.moveTo(x0, y0);
    this.pen.lineTo(x1, y1);
    this.pen.stroke();
  }

  text(text, x, y, align, colour = "faint") {
    this.pen.fillStyle = theme(colour);
    this.pen.textAlign = align;
    this.pen.fillText(text, x, y);
  }

  // Returns false if the time is out of view. `drop` moves the label into the picture.
  mark(time, label, colour, drop = 0) {
    if (time < view.from || time > view.to) return false;
    const x = this.x(time);
    this.line(x, MARGIN.top - 4, x, MARGIN.top + this.height, colour, [2, 3]);
    const side = drop === 0 ? 0 : x > MARGIN.left + this.width / 2 ? -1 : 1;
    this.text(label, x + 8 * side, MARGIN.top - 9 + drop, ["right", "center", "left"][side + 1], colour);
    return true;
  }

  markPeak() { this.mark(data.peak.row - 0.5, "peak", "ink"); }
}

// The largest byte counts, and the sums of the waits, between two times.
function between(from, to) {
  const merged = [0, 0, 0, 0, 0, 0];
  const first = Math.floor(from / data.rowsPerPoint);
  for (const point of data.points.slice(first, Math.max(Math.ceil(to / data.rowsPerPoint), first + 1))) {
    point.forEach((value, at) => (merged[at] = at === WAITS || at === STALLS ? merged[at] + value : Math.max(merged[at], value)));
  }
  return merged;
}

// A budget or a failed request far above the run would flatten it, so it stays off the chart.
const most = between(0, data.rows);
const mostHeld = Math.max(most[COMMITTED], most[RECORDED], 1024);
const fits = (value) => value <= 4 * mostHeld;
const budgetShown = data.budget !== null && fits(data.budget);
const wanted = refused && refused.live + refused.requested;
const chartTop = Math.max(mostHeld, budgetShown ? data.budget : 0, refused && fits(wanted) ? wanted : 0);
const bytesPlot = () => new Plot(byId("bytes"), 0, (data.recorded ? 1.16 : 1.08) * chartTop);
const mapPlot = () => new Plot(byId("map"), view.low, view.high);

function drawBytes() {
  const plot = bytesPlot();
  plot.clear();
  const columns = Array.from({ length: plot.width }, (_, at) =>
    between(plot.timeAt(MARGIN.left + at), plot.timeAt(MARGIN.left + at + 1)));
  const layers = {
    committed: (point) => point[COMMITTED],
    pending: (point) => Math.min(point[LIVE] + point[PENDING], point[COMMITTED]),
    live: (point) => point[LIVE],
  };
  for (const [name, top] of Object.entries(layers)) {
    plot.pen.fillStyle = theme(name);
    plot.pen.beginPath();
    columns.forEach((point, at) => plot.pen.rect(MARGIN.left + at, plot.y(top(point)), 1, plot.y(0) - plot.y(top(point))));
    plot.pen.fill();
  }
  for (const [kind, colour, lift] of [[WAITS, "ink", 0], [STALLS, "alarm", 5]]) {
    plot.pen.fillStyle = theme(colour);
    columns.forEach((point, at) => point[kind] && plot.pen.fillRect(MARGIN.left + at, MARGIN.top - 4 + lift, 1, 4));
  }
  if (budgetShown) plot.line(MARGIN.left, plot.y(data.budget), MARGIN.left + plot.width, plot.y(data.budget), "alarm", [6, 4]);
  drawRecorded(plot, columns);
  plot.markPeak();
}

// The run under the file's own allocator: what it held, and the request that it could not serve.
function drawRecorded(plot, columns) {
  const { pen } = plot;
  if (reserved) {
    Object.assign(pen, { strokeStyle: theme("recorded"), lineWidth: 2 });
    pen.setLineDash([]);
    pen.beginPath();
    columns.forEach((point, at) => [0, 1].forEach((edge) => pen.lineTo(MARGIN.left + at + edge, Math.round(plot.y(point[RECORDED])))));
    pen.stroke();
    pen.lineWidth = 1;
  }
  if (begins > 0 && begins < data.rows) plot.mark(begins, "recording begins", "faint", 22);
  if (refused && plot.mark(refused.row, refused.label, "alarm", begins > 0 ? 36 : 22)) {
    const [bottom, top] = [plot.y(refused.live), plot.y(Math.min(wanted, plot.high))];
    pen.fillRect(plot.x(refused.row) - 3, top, 6, Math.max(bottom - top, 2));
  }
}

// Boxes go straight into pixels: half a million calls to fillRect take seconds.
function paintBoxes(plot) {
  const [width, height] = [plot.width, plot.height].map((size) => Math.ceil(size * devicePixelRatio));
  const image = new ImageData(width, height);
  const pixels = new Uint32Array(image.data.buffer);
  const pack = (colour, light) => new Uint32Array(new Uint8ClampedArray([...colour.map((part) => part * light), 255]).buffer)[0];
  const shades = STREAM_COLOURS.map((colour) => [1, 1.12, 0.9, 0.7].map((light) => pack(colour, light)));
  const [across, up] = [width / (view.to - view.from), height / (view.high - view.low)];
  const marked = [];
  map.boxes.forEach((box, at) => {
    if (box.to <= view.from || box.from >= view.to || box.high <= view.low || box.low >= view.high) return;
    const left = Math.max(Math.floor((box.from - view.from) * across), 0);
    const right = clamp(Math.floor((box.to - view.from) * across), left + 1, width);
    const top = Math.max(Math.floor((view.high - box.high) * up), 0);
    const bottom = clamp(Math.floor((view.high - box.low) * up), top + 1, height);
    const shade = shades[box.stream % shades.length];
    const outlined = right - left > 5 && bottom - top > 5;
    for (let line = top; line < bottom; line++) {
      pixels.fill(shade[outlined && line === top ? 3 : at % 3], line * width + left, line * width + right);
      if (outlined) pixels[line * width + left] = shade[3];
    }
    if (box.marks && box.from >= view.from) marked.push(box);
  });
  const layer = new OffscreenCanvas(width, height);
  layer.getContext("2d").putImageData(image, 0, 0);
  plot.pen.drawImage(layer, MARGIN.left, MARGIN.top, plot.width, plot.height);
  return marked;
}

function drawMap() {
  const plot = mapPlot();
  plot.clear();
  const marked = paintBoxes(plot);
  for (const [height] of map.spans.slice(1, 200)) {
    if (height > view.low && height < view.high) {
      plot.line(MARGIN.left, plot.y(height), MARGIN.left + plot.width, plot.y(height), "faint", [1, 4]);
    }
  }
  // One mark of a kind to a cell, so that thousands of waits do not bury the boxes.
  const cell = marked.length > 500 ? 14 : 2;
  for (const [kind, colour, side] of [[WAITED, "ink", -1], [STALLED, "alarm", 1]]) {
    const taken = new Set();
    plot.pen.fillStyle = theme(colour);
    for (const box of marked.filter(({ marks }) => marks & kind)) {
      const x = plot.x(box.from);
      const y = plot.y(clamp((box.low + box.high) / 2, view.low, view.high));
      const key = Math.floor(x / cell) * 4096 + Math.floor(y / cell);
      if (taken.has(key)) continue;
      taken.add(key);
      plot.pen.fill(new Path2D(`M${x} ${y}l${6 * side} -3.5v7z`));
    }
  }
  plot.markPeak();
}

function show(next) {
  view = next;
  byId("reset").disabled = view === whole;
  drawBytes();
  drawMap();
}

function describeBytes(plot, x) {
  const row = clamp(Math.ceil(plot.timeAt(x)), 1, data.rows);
  const first = row - ((row - 1) % data.rowsPerPoint);
  const last = Math.min(first + data.rowsPerPoint - 1, data.rows);
  const point = between(row - 1, row);
  return [
    first === last ? `row ${count(row)}` : `rows ${count(first)} to ${count(last)}, at most`,
    reserved && `PyTorch reserved ${bytes(point[RECORDED])}`,
    `committed ${bytes(point[COMMITTED])}`,
    `pending ${bytes(point[PENDING])}`,
    `live ${bytes(point[LIVE])}`,
    point[WAITS] + point[STALLS] > 0 && `waits ${count(point[WAITS])}, stalls ${count(point[STALLS])}`,
  ];
}

function describeBox(plot, x, y) {
  const [from, to, low, high] = [plot.timeAt(x - 1), plot.timeAt(x + 1), plot.valueAt(y + 1), plot.valueAt(y - 1)];
  const at = map.boxes.findLastIndex((box) => box.from < to && box.to > from && box.low < high && box.high > low);
  if (at < 0) return [];
  const box = map.boxes[at];
  const [height, start] = map.spans.findLast(([height]) => height <= box.low);
  return [
    data.names && `buffer ${data.names[at]}`,
    `${bytes(box.high - box.low)} at 0x${(BigInt(start) + BigInt(box.low - height)).toString(16)}`,
    `stream ${data.streams[box.stream]}`,
    `rows ${count(box.from + 1)} to ${box.to < data.rows ? count(box.to + 1) : "the end"}`,
    box.marks & WAITED && "its stream waited for the memory",
    box.marks & STALLED && "the host stalled for the memory",
  ];
}

// Hovering describes what is under the pointer. Dragging zooms in time, and on the map in address.
function listen(plotOf, describe, zoomsUp) {
  const { canvas } = plotOf();
  const [tip, band] = [byId("tip"), byId("band")];
  let start = null;
  const dragged = ({ offsetX: x, offsetY: y }) => {
    const tall = zoomsUp && Math.abs(y - start.y) > 12;
    const [top, bottom] = tall ? [Math.min(y, start.y), Math.max(y, start.y)] : [MARGIN.top, MARGIN.top + plotOf().height];
    return { left: Math.min(x, start.x), right: Math.max(x, start.x), top, bottom, tall };
  };
  const cancel = () => {
    start = null;
    band.hidden = tip.hidden = true;
  };
  canvas.onpointerdown = (event) => {
    if (event.button !== 0) return;
    start = { x: event.offsetX, y: event.offsetY };
    canvas.setPointerCapture(event.pointerId);
  };
  canvas.onpointermove = (event) => {
    const lines = start ? [] : describe(plotOf(), event.offsetX, event.offsetY).filter(Boolean);
    tip.textContent = lines.join("\n");
    tip.hidden = lines.length === 0;
    tip.style.left = `${Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 20)}px`;
    tip.style.top = `${Math.min(event.clientY + 14, innerHeight - tip.offsetHeight - 4)}px`;
    if (!start) return;
    const [{ left, right, top, bottom }, origin] = [dragged(event), canvas.getBoundingClientRect()];
    band.hidden = false;
    band.style.cssText = `left:${origin.x + left}px;top:${origin.y + top}px;width:${right - left}px;height:${bottom - top}px`;
  };
  canvas.onpointerup = (event) => {
    if (!start) return;
    const [{ left, right, top, bottom, tall }, plot] = [dragged(event), plotOf()];
    cancel();
    const next = { ...view, from: Math.floor(plot.timeAt(left)), to: Math.ceil(plot.timeAt(right)) };
    if (tall) Object.assign(next, { low: Math.floor(plot.valueAt(bottom)), high: Math.ceil(plot.valueAt(top)) });
    if (right - left > 4 && next.to > next.from && next.high > next.low) show(next);
  };
  canvas.onpointerleave = canvas.onpointercancel = cancel;
  canvas.ondblclick = () => show(whole);
}

function writeHeading() {
  document.title = `${data.title}: fencepool`;
  byId("title").textContent = data.title;
  byId("failure").hidden = data.failure === null;
  byId("failure").textContent = data.failure && `The replay stopped at ${data.failure}`;
  for (const [label, value] of data.figures) {
    const figure = add(byId("figures"), "div");
    add(figure, "dt", label);
    add(figure, "dd", value);
  }
}

// The facts and the advice stand above the chart, and what they rest on below it, with the figures.
function writeAnswer() {
  if (begins > 0) byId("time-note").append(` What was live before the recording is allocated up to row ${count(begins)}.`);
  if (!data.answer) return;
  Object.assign(byId("replay"), { hidden: false }).after(byId("figures"));
  Object.assign(byId("verdict"), { hidden: false, textContent: data.answer.verdict });
  for (const { sentences, table, leads } of data.answer.sections) {
    const section = add(byId(leads ? "facts" : "grounds"), "section");
    add(section, "p", sentences.join(" "));
    if (table.length === 0) continue;
    const grid = add(Object.assign(add(section, "div"), { className: "scroll" }), "table");
    table.forEach((cells, at) => {
      const line = add(grid, "tr");
      cells.forEach((cell) => add(line, at === 0 ? "th" : "td", cell));
    });
  }
}

function writeLegends() {
  const key = (legend, ...rest) => addKey(add(byId(legend), "span"), ...rest);
  key("bytes-legend", "■", "var(--live)", "live");
  key("bytes-legend", "■", "var(--pending)", "pending: freed, not known complete");
  key("bytes-legend", "■", "var(--committed)", "committed");
  if (reserved) key("bytes-legend", "━", "var(--recorded)", "PyTorch reserved");
  if (refused) key("bytes-legend", "▮", "var(--alarm)", "the request that failed");
  if (data.budget !== null) key("bytes-legend", "╌", "var(--alarm)", budgetShown ? "budget" : "budget (above the chart)");
  data.streams.slice(0, 20).forEach((name, at) => key("map-legend", "■", `rgb(${streamColour(at)})`, `stream ${name}`));
  if (data.streams.length > 20) add(byId("map-legend"), "span", `and ${count(data.streams.length - 20)} more`);
  for (const [kind, symbol, colour, label] of [[WAITS, "▶", "ink", "a stream waited"], [STALLS, "◀", "alarm", "the host stalled"]]) {
    if (most[kind] === 0) continue;
    key("bytes-legend", "╹", `var(--${colour})`, label);
    key("map-legend", `${symbol}\ufe0e`, `var(--${colour})`, label);
  }
  if (map.spans.length > 1) byId("map-note").append(" Dotted lines stand for addresses that nothing used.");
  if (data.boxesLeftOut) byId("map-note").append(` The ${count(data.boxesLeftOut)} smallest boxes are not drawn.`);
}

function writePeak() {
  const { row, largest, others, otherBytes } = data.peak;
  const total = largest.reduce((sum, [, size]) => sum + size, otherBytes);
  const number = largest.length + others;
  const rest = others ? ` The smallest ${count(others)}, ${bytes(otherBytes)} in all, are not listed.` : "";
  byId("peak-note").textContent = number === 0
    ? "Nothing was allocated."
    : `At row ${count(row)}, ${count(number)} ${number === 1 ? "buffer" : "buffers"} held ${bytes(total)}.${rest}`;
  for (const [name, size, stream, born, freed] of largest) {
    const line = add(byId("peak"), "tr");
    add(line, "td", name);
    addKey(add(line, "td"), "■", `rgb(${streamColour(stream)})`, data.streams[stream]);
    const share = `${((100 * size) / total).toFixed(1)}%`;
    for (const cell of [bytes(size), share, count(born), freed === null ? "never" : count(freed)]) add(line, "td", cell);
  }
}

writeHeading();
writeAnswer();
writeLegends();
writePeak();
listen(bytesPlot, describeBytes, false);
listen(mapPlot, describeBox, true);
byId("reset").onclick = () => show(whole);
onresize = matchMedia("(prefers-color-scheme: dark)").onchange = () => show(view);
show(whole);
