// Plots of an episode's numbers. A readout shows a value only at the step that it is from.
const ARRAYS = { f4: Float32Array, f8: Float64Array, i8: BigInt64Array, u8: BigUint64Array };
const LINES_IN_A_PLOT = 4;
const DRAWN_BUCKETS = 400;

// The fewest digits that stand for this very value.
function exactText(value, type) {
  if (type !== "f4" || !Number.isFinite(value)) return String(value);
  for (let digits = 1; ; digits++) if (Math.fround(+value.toPrecision(digits)) === value) return String(+value.toPrecision(digits));
}

function linesOf(field) {
  const values = new ARRAYS[field.type](bytesOf(field.values).buffer);
  const steps = field.steps && new Int32Array(bytesOf(field.steps).buffer);
  const length = values.length / field.lines;
  return Array.from({ length: field.lines }, (_, dimension) => {
    const part = (array) => array.subarray(dimension * length, (dimension + 1) * length);
    return { field, dimension, values: part(values), steps: field.isThinned ? part(steps) : steps };
  });
}

const stepAt = (line, place) => (line.steps ? line.steps[place] : place);

function readout(line, step) {
  const place = line.steps ? placeAtOrBefore(line.steps, step) : step;
  if (place >= 0 && place < line.values.length && stepAt(line, place) === step) return exactText(line.values[place], line.field.type);
  return line.field.isThinned && step < stepAt(line, line.values.length - 1) ? "left out" : "none";
}

// Dimensions with the same name share a plot, so that an action lies over the state that follows it.
function groupLines(fields) {
  const groups = new Map();
  for (const line of fields.flatMap(linesOf)) {
    const { name, names, width } = line.field;
    const own = names?.[line.dimension];
    const first = line.dimension - (line.dimension % LINES_IN_A_PLOT);
    const span = `[${first}:${Math.min(first + LINES_IN_A_PLOT, width)}]`;
    const title = own ?? (width > LINES_IN_A_PLOT ? name + span : name);
    line.label = own ? name : width > 1 ? `[${line.dimension}]` : "";
    let key = `${own ? "named" : "field"} ${title}`;
    while (groups.get(key)?.lines.length >= LINES_IN_A_PLOT) key += "+";
    if (!groups.has(key)) groups.set(key, { title, isNamed: Boolean(own), lines: [] });
    groups.get(key).lines.push(line);
  }
  return [...groups.values()];
}

// Of the finite values. Its ends keep their own type, as a time stamp may have more digits than a float.
function extentOf(lines) {
  let [low, high, type] = [null, null, lines[0].field.type];
  for (const line of lines) {
    for (const value of line.values) {
      if (!Number.isFinite(Number(value))) continue;
      if (low === null || value < low) low = value;
      if (high === null || value > high) high = value;
    }
    if (line.field.type !== type) type = "f8";
  }
  const above = (value) => (typeof value === typeof low ? Number(value - low) : Number(value) - Number(low));
  return { low, high, type, above, span: low === null ? 0 : above(high) };
}

function extentText({ low, high, type, span }) {
  if (low === null) return "no finite value";
  // Four digits are enough only while they tell the two ends apart.
  const isShort = typeof low === "number" && typeof high === "number" && span > Math.abs(high) / 100;
  const text = (value) => (isShort ? String(+value.toPrecision(4)) : exactText(value, type));
  return span ? `${text(low)} to ${text(high)}` : `always ${text(low)}`;
}

// Each bucket of steps is drawn from its least to its greatest value, so no spike is lost.
function pathOf(line, extent, x) {
  const size = Math.ceil(line.values.length / DRAWN_BUCKETS);
  const [parts, gaps] = [[], []];
  for (let start = 0, isJoined = false; start < line.values.length; start += size) {
    let [lowest, highest, isBroken] = [-1, -1, false];
    for (let place = start; place < Math.min(start + size, line.values.length); place++) {
      const value = line.values[place];
      if (!Number.isFinite(Number(value))) {
        if (!isBroken) gaps.push(`M${x(stepAt(line, place))} 0v100`);
        isBroken = true;
        continue;
      }
      if (lowest < 0 || value < line.values[lowest]) lowest = place;
      if (highest < 0 || value > line.values[highest]) highest = place;
    }
    if (start && !line.field.isThinned && stepAt(line, start) - stepAt(line, start - 1) > 1) isJoined = false;
    for (const place of lowest < 0 ? [] : new Set([Math.min(lowest, highest), Math.max(lowest, highest)])) {
      const y = extent.span ? 96 - (92 * extent.above(line.values[place])) / extent.span : 50;
      parts.push(`${isJoined ? "L" : "M"}${x(stepAt(line, place))} ${y.toFixed(1)}h0`);
      isJoined = true;
    }
    if (isBroken) isJoined = false;
  }
  return { line: parts.join(""), gaps: gaps.join("") };
}

function makePlot({ title, isNamed, lines }, last, seek) {
  const [shared, own] = [extentOf(lines), lines.map((line) => extentOf([line]))];
  // On a shared scale, a line that moves far less than the others would look flat.
  const sharesScale = own.every((extent) => !extent.span || extent.span > shared.span / (isNamed ? 10 : 20));
  const x = (step) => +((100 * step) / Math.max(last, 1)).toFixed(3);
  const svg = shape("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": `${title} by step` });
  const paths = lines.map((line, place) => pathOf(line, sharesScale ? shared : own[place], x));
  const drawn = paths.map((path, place) => shape("path", { d: path.line, class: `c${place}` }));
  svg.append(...drawn.reverse(), shape("path", { d: paths.map((path) => path.gaps).join(""), class: "gap" }));
  svg.onpointerdown = svg.onpointermove = (event) => {
    const box = svg.getBoundingClientRect();
    if (event.buttons) seek(Math.round((last * (event.clientX - box.left)) / box.width));
  };
  const cursor = make("div", { className: "cursor" });
  const readouts = lines.map((_, place) => make("span", { className: `c${place}` }));
  const heading = make("h4", {}, title, " ", make("span", { className: "quiet" }, sharesScale ? extentText(shared) : "each on its own scale"));
  const element = make("div", { className: "plot" }, heading, make("div", { className: "chart" }, svg, cursor), make("div", { className: "legend" }, ...readouts));
  const moveTo = (step) => {
    cursor.style.transform = `translateX(${x(step)}%)`;
    lines.forEach((line, place) => {
      const scale = sharesScale ? "" : ` (${extentText(own[place])})`;
      readouts[place].textContent = `${line.label}${line.label && ": "}${readout(line, step)}${scale}`;
    });
  };
  return { element, lines, moveTo };
}
