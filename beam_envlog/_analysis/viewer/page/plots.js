// Plots of an episode's numbers. They zoom together, and each is drawn only once it comes into sight.
import { ALARM, axis, COLOURS, sideAxis } from "page/charts.js";
import { make, setText } from "page/dom.js";
import { extentOf, groupLines, readout, stepAt } from "page/lines.js";
import uPlot from "uplot";

const HEIGHT = 104;
const LEAST_STEPS = 4;

/**
 * The steps and values of a line. Null breaks it, and `broken` has the steps that are NaN or infinite.
 * @param {Line} line
 * @param {(value: number | bigint) => number} convert
 */
function pointsOf(line, convert) {
  const [steps, broken] = /** @type {number[][]} */ ([[], []]);
  /** @type {(number | null)[]} */
  const values = [];
  for (let place = 0; place < line.values.length; place++) {
    const [step, before] = [stepAt(line, place), steps.at(-1) ?? -1];
    if (step === before) continue;
    if (step > before + 1 && !line.field.isThinned) {
      steps.push(before + 1);
      values.push(null);
    }
    const isNumber = Number.isFinite(Number(line.values[place]));
    if (!isNumber) broken.push(step);
    steps.push(step);
    values.push(isNumber ? convert(line.values[place]) : null);
  }
  return { steps, values, broken };
}

/**
 * A value between two gaps has no line, and so gets a point.
 * @param {uPlot} chart
 * @param {number} series
 */
function lonePoints(chart, series) {
  const values = chart.data[series];
  const known = [...values.keys()].filter((place) => values[place] !== undefined);
  const isGap = (/** @type {number} */ n) => (values[known[n]] ?? null) === null;
  const lone = known.filter((_, n) => !isGap(n) && isGap(n - 1) && isGap(n + 1));
  return lone.length ? lone : null;
}

class Plot {
  /** @param {import("page/lines.js").Group} group @param {Plots} all */
  constructor({ title, isPair, lines }, all) {
    this.lines = lines;
    this.all = all;
    this.shared = extentOf(lines);
    this.own = lines.map((line) => extentOf([line]));
    // On a shared scale, a line that moves far less than the others would look flat.
    this.sharesScale = this.own.every(({ span }) => !span || span > this.shared.span / (isPair ? 10 : 20));
    this.holder = make("div", { className: "chart" });
    this.cursor = make("div", { className: "cursor" });
    this.readouts = lines.map((_, place) => make("span", { className: `c${place}` }));
    const range = make("span", { className: "quiet" }, this.sharesScale ? this.shared.text : "each on its own scale");
    const legend = make("div", { className: "legend" }, ...this.readouts);
    this.element = make("div", { className: "plot" }, make("h3", {}, title, " ", range), this.holder, legend);
    this.isInSight = false;
    /** @type {uPlot | null} */
    this.chart = null;
    /** @type {number[]} These steps are tinted, from the first to the last. */
    this.blamed = [];
  }

  create() {
    const points = this.lines.map((line, place) => {
      const extent = this.sharesScale ? this.shared : this.own[place];
      return pointsOf(line, extent.isNarrow ? extent.above : Number);
    });
    const series = this.lines.map((_, place) => ({
      scale: this.sharesScale ? "y" : `y${place}`,
      stroke: COLOURS[place],
      width: 1.4,
      points: { show: false, size: 4, fill: COLOURS[place], filter: lonePoints },
    }));
    const steps = axis({
      size: 18,
      space: 56,
      incrs: [0, 1, 2, 3, 4, 5, 6, 7].flatMap((n) => [1, 2, 5].map((m) => m * 10 ** n)),
    });
    const hasAxis = this.sharesScale && this.shared.span > 0 && !this.shared.isNarrow;
    /** @type {uPlot.Options} */
    const options = {
      width: this.holder.clientWidth,
      height: HEIGHT,
      padding: [6, 14, 0, hasAxis ? 0 : 38],
      legend: { show: false },
      cursor: { y: false, points: { show: false }, drag: { setScale: false, dist: 6 }, bind: { dblclick: () => null } },
      scales: {
        x: { time: false, range: () => this.all.range },
        ...(this.shared.span ? {} : { y: { range: [-1, 1] } }),
      },
      axes: hasAxis ? [steps, sideAxis()] : [steps, { show: false }],
      series: [{}, ...series],
      hooks: { draw: [(chart) => this.drawFaults(chart, points)], setSelect: [(chart) => this.zoomToSelection(chart)] },
    };
    const chart = new uPlot(options, uPlot.join(points.map((own) => [own.steps, own.values])), this.holder);
    chart.over.append(this.cursor);
    // Only a click or a tap seeks, so a finger can scroll the page.
    chart.over.onclick = (event) => this.all.seek(Math.round(chart.posToVal(event.offsetX, "x")));
    chart.over.ondblclick = () => this.all.zoomTo(0, this.all.last);
    this.chart = chart;
  }

  /** @param {uPlot} chart */
  zoomToSelection(chart) {
    const { left, width } = chart.select;
    if (!width) return;
    chart.setSelect({ left: 0, top: 0, width: 0, height: 0 }, false);
    this.all.zoomTo(chart.posToVal(left, "x"), chart.posToVal(left + width, "x"));
  }

  /** @param {uPlot} chart @param {{broken: number[]}[]} points */
  drawFaults(chart, points) {
    const { ctx, bbox } = chart;
    /** @param {number} first @param {number} last */
    const fill = (first, last) => {
      const [left, right] = [first, last].map((step) => chart.valToPos(step, "x", true));
      ctx.fillRect(left - devicePixelRatio, bbox.top, right - left + 2 * devicePixelRatio, bbox.height);
    };
    ctx.save();
    ctx.beginPath();
    ctx.rect(bbox.left, bbox.top, bbox.width, bbox.height);
    ctx.clip();
    ctx.fillStyle = ALARM;
    for (const step of points.flatMap((own) => own.broken)) fill(step, step);
    ctx.fillStyle = `${ALARM}30`;
    if (this.blamed.length) fill(this.blamed[0] - 0.5, this.blamed[1] + 0.5);
    ctx.restore();
  }

  refresh() {
    if (!this.isInSight) return;
    if (!this.chart) this.create();
    else if (this.chart.width !== this.holder.clientWidth)
      this.chart.setSize({ width: this.holder.clientWidth, height: HEIGHT });
    this.chart?.setScale("x", { min: this.all.range[0], max: this.all.range[1] });
    this.show();
  }

  show() {
    const { step, range } = this.all;
    this.cursor.hidden = step < range[0] || step > range[1];
    this.cursor.style.left = `${(100 * (step - range[0])) / (range[1] - range[0])}%`;
    for (const [place, line] of this.lines.entries()) {
      const scale = this.sharesScale ? "" : ` (${this.own[place].text})`;
      setText(this.readouts[place], `${line.label}${line.label && ": "}${readout(line, step)}${scale}`);
    }
  }
}

export class Plots {
  /** @param {Field[]} fields @param {number} last @param {(step: number) => void} seek */
  constructor(fields, last, seek) {
    this.last = Math.max(last, 1);
    this.seek = seek;
    this.step = 0;
    /** @type {[number, number]} */
    this.range = [0, this.last];
    this.plots = groupLines(fields).map((group) => new Plot(group, this));
    this.element = make("div", { className: "plots" }, ...this.plots.map((plot) => plot.element));
    const byElement = new Map(this.plots.map((plot) => [/** @type {Element} */ (plot.element), plot]));
    this.sight = new IntersectionObserver((entries) => {
      for (const { target, isIntersecting } of entries) {
        Object.assign(byElement.get(target) ?? {}, { isInSight: isIntersecting });
        byElement.get(target)?.refresh();
      }
    });
    for (const element of byElement.keys()) this.sight.observe(element);
    this.size = new ResizeObserver(() => this.zoomTo(...this.range));
    this.size.observe(this.element);
  }

  /** @param {number} first @param {number} last */
  zoomTo(first, last) {
    const width = Math.min(this.last, Math.max(LEAST_STEPS, Math.round(last - first)));
    const start = Math.max(0, Math.min(this.last - width, Math.round((first + last - width) / 2)));
    this.range = [start, start + width];
    for (const plot of this.plots) plot.refresh();
  }

  /** @param {number} factor Below 1, it shows fewer steps around the cursor. */
  zoomBy(factor) {
    const half = ((this.range[1] - this.range[0]) * factor) / 2;
    this.zoomTo(this.step - half, this.step + half);
  }

  /** @param {number} step @param {boolean} isPlaying While it plays, the plots out of sight can wait. */
  moveTo(step, isPlaying) {
    const [first, last] = this.range;
    this.step = step;
    if (step < first || step > last) this.zoomTo(step - (last - first) * 0.1, step + (last - first) * 0.9);
    for (const plot of this.plots) if (plot.isInSight || !isPlaying) plot.show();
  }

  /**
   * Tints its steps in the plot that it is about, and gives that.
   * @param {Evidence} evidence
   */
  pointAt({ kind, field, dimension, step, last_step }) {
    /** @param {Line} line */
    const isMeant = (line) =>
      `${line.field.name}/`.startsWith(`${field}/`) &&
      (dimension ?? line.dimension) === line.dimension &&
      Boolean(line.field.isInterval) === (kind === "time_gap");
    const found = this.plots.find((plot) => plot.lines.some(isMeant));
    for (const plot of this.plots) {
      plot.blamed = plot === found && step !== undefined ? [step, last_step ?? step] : [];
      plot.chart?.redraw(false);
    }
    return found?.element;
  }

  close() {
    this.sight.disconnect();
    this.size.disconnect();
    for (const plot of this.plots) plot.chart?.destroy();
  }
}
