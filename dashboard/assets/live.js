// Keeps the consumers page current and draws its charts. The server renders
// everything else: this fetches the page again and copies over what changed.

const INTERVAL = 2000; // between looks, unless the store is slow
const PATIENCE = 35000; // for one answer
const MIN_SPAN = 60000;
const MAX_SPAN = 600000; // of history, kept for this tab only
const STORAGE_KEY = `msgflux-backlog:${location.pathname}`;

const live = document.getElementById("live");
const pulse = document.getElementById("pulse");

// Each sample is {at, total, by}, where by maps "c:" + a consumer's name to its backlog.
let samples = [];
try {
  samples = JSON.parse(sessionStorage.getItem(STORAGE_KEY)) ?? [];
} catch {
  // Storage is switched off, so the chart starts afresh on each visit.
}

function record() {
  const chart = live.querySelector(".chart");
  if (!chart) return;
  const at = Date.now();
  const by = {};
  for (const row of live.querySelectorAll("tr[data-consumer]")) {
    by[`c:${row.dataset.consumer}`] = Number(row.dataset.backlog);
  }
  samples = samples.filter((sample) => sample.at >= at - MAX_SPAN && sample.at < at);
  samples.push({ at, total: Number(chart.dataset.backlog), by });
  try {
    sessionStorage.setItem(STORAGE_KEY, JSON.stringify(samples));
  } catch {
    // As above.
  }
}

function add(svg, name, attributes, text = "") {
  const element = document.createElementNS(svg.namespaceURI, name);
  for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, value);
  element.textContent = text;
  svg.append(element);
}

// plot draws value(sample) into box, with now at its right edge and top at its top.
function plot(svg, box, span, top, value) {
  const now = samples.at(-1).at;
  const points = samples.map((sample) => [
    (box.right - ((now - sample.at) / span) * (box.right - box.left)).toFixed(1),
    (box.bottom - (value(sample) / top) * (box.bottom - box.top)).toFixed(1),
  ]);
  const [x, y] = points.at(-1);
  add(svg, "polygon", { class: "area", points: `${points[0][0]},${box.bottom} ${points.join(" ")} ${x},${box.bottom}` });
  add(svg, "polyline", { class: "line", points: points.join(" ") });
  add(svg, "circle", { class: "now", cx: x, cy: y, r: 2.5 });
}

// roundUp returns a round number, at least n, whose half is round too.
function roundUp(n) {
  const unit = 10 ** Math.floor(Math.log10(Math.max(n, 10)));
  return [1, 2, 3, 4, 6, 8, 10].map((step) => step * unit).find((top) => top >= n);
}

function ago(ms) {
  const seconds = Math.round(ms / 1000);
  if (seconds === 0) return "now";
  const parts = [seconds >= 60 && `${Math.floor(seconds / 60)}m`, seconds % 60 > 0 && `${seconds % 60}s`];
  return `${parts.filter(Boolean).join(" ")} ago`;
}

function draw() {
  const svg = live.querySelector(".chart svg");
  if (!svg || samples.length === 0) return;
  const span = Math.max(MIN_SPAN, samples.at(-1).at - samples[0].at);
  const top = roundUp(Math.max(...samples.map((sample) => sample.total)));
  const box = { left: 40, right: svg.clientWidth - 4, top: 8, bottom: svg.clientHeight - 22 };
  const compact = new Intl.NumberFormat("en", { notation: "compact" });

  svg.replaceChildren();
  for (const [share, anchor] of [[0, "start"], [0.5, "middle"], [1, "end"]]) {
    const y = Math.round(box.bottom - share * (box.bottom - box.top)) + 0.5;
    const x = box.left + share * (box.right - box.left);
    add(svg, "line", { class: "grid", x1: box.left, x2: box.right, y1: y, y2: y });
    add(svg, "text", { x: box.left - 8, y: y + 4, "text-anchor": "end" }, compact.format(top * share));
    add(svg, "text", { x, y: box.bottom + 18, "text-anchor": anchor }, ago(span * (1 - share)));
  }
  plot(svg, box, span, top, (sample) => sample.total);

  for (const row of live.querySelectorAll("tr[data-consumer]")) {
    const spark = row.querySelector("svg");
    const value = (sample) => sample.by[`c:${row.dataset.consumer}`] ?? 0;
    const small = { left: 1, right: spark.clientWidth - 4, top: 4, bottom: spark.clientHeight - 4 };
    spark.replaceChildren();
    add(spark, "line", { class: "grid", x1: small.left, x2: small.right, y1: small.bottom + 0.5, y2: small.bottom + 0.5 });
    plot(spark, small, span, Math.max(10, ...samples.map(value)), value);
  }
}

// mirror makes a node like its fresh copy in place, so that focus and selection survive.
function mirror(node, fresh) {
  if (node.nodeName !== fresh.nodeName || node.dataset?.consumer !== fresh.dataset?.consumer) {
    node.replaceWith(fresh);
  } else if (node.nodeType !== Node.ELEMENT_NODE) {
    if (node.nodeValue !== fresh.nodeValue) node.nodeValue = fresh.nodeValue;
  } else {
    for (const name of node.getAttributeNames()) if (!fresh.hasAttribute(name)) node.removeAttribute(name);
    for (const { name, value } of fresh.attributes) if (node.getAttribute(name) !== value) node.setAttribute(name, value);
    const [have, want] = [[...node.childNodes], [...fresh.childNodes]];
    want.forEach((child, i) => (have[i] ? mirror(have[i], child) : node.append(child)));
    have.slice(want.length).forEach((child) => child.remove());
  }
}

function report(state, text) {
  pulse.hidden = false;
  pulse.dataset.state = live.dataset.state = state;
  if (pulse.textContent !== text) pulse.textContent = text;
}

async function refresh() {
  const response = await fetch("?page=consumers", { signal: AbortSignal.timeout(PATIENCE) });
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const fresh = page.getElementById("live");
  if (!response.ok || !fresh) {
    throw new Error(page.querySelector(".problem p")?.textContent ?? "the dashboard did not answer; try reloading");
  }
  mirror(live, fresh);
  record();
  draw();
}

async function watch() {
  const started = performance.now();
  if (!document.hidden) {
    try {
      await refresh();
      report("live", "Live");
    } catch (error) {
      report("stale", `Not updating: ${error.message}`);
    }
  }
  // Counting a large backlog is work for the store, so slow answers are asked for less often.
  setTimeout(watch, Math.min(Math.max(INTERVAL, 5 * (performance.now() - started)), 30000));
}

record();
draw();
if (!live.querySelector(".problem")) report("live", "Live");
addEventListener("resize", draw);
setTimeout(watch, INTERVAL);
