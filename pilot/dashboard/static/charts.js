// The series and the timeline, drawn with uPlot.

import { badge, byId, clock, counted, duration, element, fill, groupOf, number, span } from "./dom.js";

const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const FONT = "11px system-ui, sans-serif";
const TIME_LABELS = [
  [86400, "{MMM} {D}", null, null, null, null, null, null, 1],
  [3600, "{HH}:{mm}", null, null, "{MMM} {D} {HH}:{mm}", null, null, null, 0],
  [60, "{HH}:{mm}", null, null, null, null, null, null, 1],
  [1, "{HH}:{mm}:{ss}", null, null, null, null, null, null, 1],
  [0.001, ":{ss}.{fff}", null, null, null, null, null, null, 1],
];

const axis = (more) => ({
  font: FONT,
  stroke: () => colour("muted"),
  grid: { stroke: () => colour("line"), width: 1 },
  ticks: { show: false },
  ...more,
});

function chart(id, height, onZoom, { hooks, yAxis, ...options }) {
  const box = byId(id);
  const setSelect = (plot) => {
    const { left, width } = plot.select;
    plot.setSelect({ width: 0, height: 0 }, false);
    if (width > 4) onZoom({ since: plot.posToVal(left, "x"), until: plot.posToVal(left + width, "x") });
  };
  const settings = {
    width: 400,
    height,
    padding: [8, 26, 0, 0],
    axes: [axis({ size: 24, space: 70, values: TIME_LABELS, grid: { show: false } }), axis(yAxis)],
    cursor: { y: false, points: { show: false }, drag: { setScale: false }, bind: { dblclick: () => () => onZoom({}) } },
    hooks: { setSelect: [setSelect], ...hooks },
    ...options,
  };
  const plot = new uPlot(settings, options.series.map(() => []), box);
  new ResizeObserver(() => box.clientWidth && plot.setSize({ width: box.clientWidth, height: plot.height })).observe(box);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => plot.redraw(false, true));
  return plot;
}

// Each line is [its name in the answer, its label, its colour]. Returns a function that shows an answer.
export function seriesChart(id, lines, onZoom) {
  const series = lines.map(([, label, tone]) => ({
    label,
    stroke: () => colour(tone),
    fill: () => (tone === "muted" ? null : `${colour(tone)}26`),
    dash: tone === "muted" ? [4, 4] : [],
    width: 1.5,
    points: { show: false },
    paths: uPlot.paths.stepped({ align: -1 }),
    value: (_, value) => (value === null ? "" : number(value)),
  }));
  const plot = chart(id, 140, onZoom, {
    series: [{ label: " ", value: (_, value) => clock(value) }, ...series],
    scales: { y: { range: (_, low, high) => [0, 1.1 * high || 1] } },
    yAxis: { size: 46, space: 22, values: (_, splits) => splits.map(number) },
  });
  return (activity) => plot.setData([activity.time, ...lines.map(([name]) => activity[name])]);
}

// Returns a function that draws an answer of /api/timeline for a range of time.
export function timelineChart(id, onZoom, onOpen) {
  let [nodes, bars, lanes] = [[], [], 1];
  const top = (bar) => nodes[bar.node].first + bar.lane;

  function draw({ ctx, bbox }) {
    const [pixel, laneHeight] = [uPlot.pxRatio, bbox.height / lanes];
    const gap = Math.min(2 * pixel, laneHeight / 6);
    const tones = Object.fromEntries(["running", "done", "failed", "canceled"].map((name) => [name, colour(name)]));
    ctx.save();
    ctx.beginPath();
    ctx.rect(bbox.left, bbox.top, bbox.width, bbox.height);
    ctx.clip();
    for (const bar of bars) {
      const [left, right] = [bar.start, bar.stop].map((time) => plot.valToPos(time, "x", true));
      ctx.fillStyle = tones[groupOf(bar.state)];
      const width = Math.max(pixel, right - left - pixel);
      ctx.fillRect(left, bbox.top + top(bar) * laneHeight, width, bar.height * laneHeight - gap);
    }
    ctx.restore();
  }

  function barAt(event) {
    const area = plot.over.getBoundingClientRect();
    const [x, lane] = [event.clientX - area.left, ((event.clientY - area.top) / area.height) * lanes];
    const within = (margin) => (bar) =>
      top(bar) <= lane && lane < top(bar) + bar.height &&
      bar.start <= plot.posToVal(x + margin, "x") && plot.posToVal(x - margin, "x") <= bar.stop;
    return bars.findLast(within(0)) ?? bars.findLast(within(3));
  }

  function point(event) {
    const [bar, tip] = [barAt(event), byId("tip")];
    tip.hidden = !bar;
    plot.over.style.cursor = bar ? "pointer" : "";
    if (!bar) return;
    const where = `${nodes[bar.node].host}${bar.gpus.length ? `, GPU ${bar.gpus.join(", ")}` : ""}`;
    fill("tip", element("strong", { className: "clip" }, bar.name || bar.uid), badge(bar.state),
      span("muted", ` ${duration(bar.stop - bar.start)} on ${where}`));
    tip.style.left = `${Math.min(event.clientX + 12, innerWidth - tip.offsetWidth - 20)}px`;
    tip.style.top = `${event.clientY + 16}px`;
  }

  const shortened = (text, most) => (text.length > most ? `${text.slice(0, most - 1)}…` : text);
  const labelled = () => nodes.filter((_, index) => index % Math.ceil(nodes.length / 12) === 0);
  const plot = chart(id, 120, onZoom, {
    series: [{}, { paths: () => null, points: { show: false } }],
    legend: { show: false },
    scales: { y: { dir: -1, range: () => [0, lanes] } },
    yAxis: {
      size: () => (innerWidth < 600 ? 56 : 100),
      grid: { show: false },
      splits: () => labelled().map((node) => node.first + node.lanes / 2),
      values: () => labelled().map(({ label }) => shortened(label, innerWidth < 600 ? 7 : 14)),
    },
    hooks: { draw: [draw] },
  });
  plot.over.addEventListener("mousemove", point);
  plot.over.addEventListener("mouseleave", () => (byId("tip").hidden = true));
  plot.over.addEventListener("click", (event) => barAt(event) && onOpen(barAt(event).uid));

  return (timeline, range, pilots) => {
    // Failures are drawn last, so that their neighbours cannot hide them.
    bars = timeline.bars.toSorted((one, other) => (one.state === "Failed") - (other.state === "Failed"));
    let next = 0;
    nodes = timeline.nodes.map((node) => {
      const pilot = pilots.find(({ uid }) => uid === node.pilot);
      const first = next;
      next += node.lanes + 0.5;
      return { ...node, first, label: (pilot?.nodes.length === 1 && pilot.name) || node.host.split(".")[0] };
    });
    lanes = Math.max(1, next - 0.5);
    fill(`${id}-note`, "a row for each core in use",
      timeline.latest && `; the ${range.since ? "first" : "latest"} ${counted(timeline.latest, "unit")}`);
    const since = range.since ?? bars.reduce((least, bar) => Math.min(least, bar.start), Infinity);
    const until = range.until ?? bars.reduce((most, bar) => Math.max(most, bar.stop), 0);
    plot.setSize({ width: byId(id).clientWidth || plot.width, height: 32 + Math.min(320, Math.max(48, 12 * lanes)) });
    plot.setData(bars.length || range.since ? [[since, until], [0, 0]] : [[], []]);
  };
}
