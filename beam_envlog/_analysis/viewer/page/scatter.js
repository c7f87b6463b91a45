// The listed episodes by two of their numbers. A click on a point opens its episode.
import { ALARM, axis, COLOURS, sideAxis } from "page/charts.js";
import { cellText, numberOf } from "page/columns.js";
import { byId, setOptions, setText } from "page/dom.js";
import { choose, onChange, state } from "page/state.js";
import { columnsOfTable } from "page/table.js";
import uPlot from "uplot";

const REACH_PIXELS = 16;
const holder = byId("scatter-plot");
const selects = ["x", "y"].map((name) => /** @type {HTMLSelectElement} */ (byId(`scatter-${name}`)));
/** @type {{row: Row, x: number, y: number}[]} */
let points = [];
/** @type {uPlot | null} */
let plot = null;
let areChosenByUser = false;

/** @param {"x" | "y"} name @returns {[number, number]} */
function rangeOf(name) {
  const low = points.reduce((least, point) => Math.min(least, point[name]), Number.POSITIVE_INFINITY);
  const high = points.reduce((most, point) => Math.max(most, point[name]), Number.NEGATIVE_INFINITY);
  const margin = (high - low || Math.abs(high) || 1) * 0.06;
  return points.length ? [low - margin, high + margin] : [0, 1];
}

/** @param {uPlot} own */
function drawPoints(own) {
  const { ctx } = own;
  const radius = (points.length > 2000 ? 1.5 : 3.5) * devicePixelRatio;
  /** @param {Row} row */
  const layer = (row) => (row === state.chosen ? 3 : row.ticked ? 0 : row.evidence.length ? 2 : 1);
  ctx.save();
  for (const [number, colour] of ["#8a93a366", `${COLOURS[0]}bb`, ALARM, COLOURS[1]].entries()) {
    const size = radius * (number === 3 ? 1.7 : 1);
    ctx.beginPath();
    for (const point of points.filter(({ row }) => layer(row) === number)) {
      const [x, y] = [own.valToPos(point.x, "x", true), own.valToPos(point.y, "y", true)];
      ctx.moveTo(x + size, y);
      ctx.arc(x, y, size, 0, 2 * Math.PI);
    }
    ctx.fillStyle = colour;
    ctx.fill();
  }
  ctx.restore();
}

/** @param {uPlot} own @param {MouseEvent} event */
function rowAt(own, event) {
  const box = own.over.getBoundingClientRect();
  let [nearest, least] = [/** @type {Row | null} */ (null), REACH_PIXELS];
  for (const { row, x, y } of points) {
    const [across, down] = [own.valToPos(x, "x") + box.left, own.valToPos(y, "y") + box.top];
    const distance = Math.hypot(across - event.clientX, down - event.clientY);
    if (distance < least) [nearest, least] = [row, distance];
  }
  return nearest;
}

/** @param {Row | null} row */
function describe(row) {
  const columns = columnsOfTable().filter(({ key }) => selects.some((select) => select.value === key));
  const values = row && columns.map((column) => `${column.label} ${cellText(row, column)}`).join(", ");
  const lacking = state.listed.length - points.length;
  const usual = `Click a point to open it. Suspects are red.${lacking ? ` Without both values: ${lacking}.` : ""}`;
  setText(byId("scatter-point"), row ? `${row.name}: ${values}` : usual);
}

function draw() {
  if (byId("scatter").hidden || !holder.clientWidth) return;
  const columns = columnsOfTable().filter((column) => column.isNumber);
  const varies = (/** @type {string} */ key) => new Set(state.rows.map((row) => row[key])).size > 2;
  const varying = columns.filter(({ key }) => varies(key));
  const preferred = [...new Set([...varying.filter(({ key }) => key.startsWith("score.")), ...varying, ...columns])];
  for (const [place, select] of selects.entries()) {
    setOptions(
      select,
      columns.map(({ key, label }) => [key, label]),
    );
    if (!areChosenByUser) select.value = (preferred[place] ?? preferred[0])?.key ?? "";
  }
  const [across, up] = selects.map((select) => select.value);
  points = state.listed
    .map((row) => ({ row, x: numberOf(row, across), y: numberOf(row, up) }))
    .filter(({ x, y }) => Number.isFinite(x) && Number.isFinite(y));
  plot?.destroy();
  const [x, y] = [rangeOf("x"), rangeOf("y")];
  const own = new uPlot(
    {
      width: holder.clientWidth,
      height: holder.clientHeight,
      legend: { show: false },
      cursor: { show: false },
      scales: { x: { time: false, range: x }, y: { range: y } },
      axes: [axis({ size: 22, space: 70 }), sideAxis()],
      series: [{}, { paths: () => null, points: { show: false } }],
      hooks: { draw: [drawPoints] },
    },
    [x, y],
    holder,
  );
  own.over.onmousemove = (event) => describe(rowAt(own, event));
  own.over.onclick = (event) => choose(rowAt(own, event) ?? state.chosen);
  plot = own;
  describe(null);
}

export function startScatter() {
  byId("show-scatter").onclick = () => {
    byId("show-scatter").ariaPressed = String(byId("scatter").hidden);
    byId("scatter").hidden = !byId("scatter").hidden;
  };
  for (const select of selects) {
    select.onchange = () => {
      areChosenByUser = true;
      draw();
    };
  }
  onChange(["listed"], draw);
  onChange(["marks", "chosen"], () => plot?.redraw());
  new ResizeObserver(draw).observe(holder);
}
