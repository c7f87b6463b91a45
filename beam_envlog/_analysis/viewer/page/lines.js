// An episode's numbers as lines, and which of them share a plot. A readout shows a value only at its own step.
import { bytesOf, placeAtOrBefore, rounded } from "page/dom.js";

const ARRAYS = { f4: Float32Array, f8: Float64Array, i8: BigInt64Array, u8: BigUint64Array };
const LINES_IN_A_PLOT = 4;

/** @typedef {{title: string, isPair: boolean, lines: Line[]}} Group */

/**
 * The fewest digits that stand for this very value.
 * @param {number | bigint} value
 * @param {Field["type"]} type
 */
function exactText(value, type) {
  if (type !== "f4" || typeof value !== "number" || !Number.isFinite(value)) return String(value);
  let digits = 1;
  while (digits < 9 && Math.fround(+value.toPrecision(digits)) !== value) digits++;
  return rounded(value, digits);
}

/** @param {Field} field @returns {Line[]} */
function linesOf(field) {
  const values = new ARRAYS[field.type](bytesOf(field.values).buffer);
  const steps = field.steps ? new Int32Array(bytesOf(field.steps).buffer) : null;
  const length = values.length / field.dimensions.length;
  return field.dimensions.map((dimension, place) => {
    const [start, stop] = [place * length, (place + 1) * length];
    const own = steps && field.isThinned ? steps.subarray(start, stop) : steps;
    return { field, dimension, label: "", values: values.subarray(start, stop), steps: own };
  });
}

/** @param {Line} line @param {number} place */
export const stepAt = (line, place) => (line.steps ? line.steps[place] : place);

/** @param {Line} line @param {number} step */
export function readout(line, step) {
  const place = line.steps ? placeAtOrBefore(line.steps, step) : step;
  const isHere = place >= 0 && place < line.values.length && stepAt(line, place) === step;
  if (isHere) return exactText(line.values[place], line.field.type);
  return line.field.isThinned && step < stepAt(line, line.values.length - 1) ? "left out" : "none";
}

/**
 * The action and the state that are as wide, and whose dimensions no names tell apart.
 * @param {Field[]} fields
 */
function pairedByRole(fields) {
  const having = (/** @type {string} */ role) => fields.filter((own) => own.role === role && !own.isInterval);
  /** @type {Map<Field, Field[]>} */
  const pairs = new Map();
  for (const action of having("action")) {
    const fits = (/** @type {Field} */ own) => own.width === action.width && !(own.names && action.names);
    const follower = having("state").find((own) => fits(own) && !pairs.has(own));
    for (const own of follower ? [action, follower] : []) pairs.set(own, follower ? [action, follower] : []);
  }
  return pairs;
}

/**
 * An action lies over the state that follows it: by the dimensions' names, or else by their places.
 * @param {Field[]} fields
 * @returns {Group[]}
 */
export function groupLines(fields) {
  const pairs = pairedByRole(fields);
  /** @type {Map<string, Group>} */
  const groups = new Map();
  for (const line of fields.flatMap(linesOf)) {
    const { field, dimension } = line;
    const pair = pairs.get(field);
    const named = (pair ?? [field]).map((own) => own.names?.[dimension]).find(Boolean);
    const shared = field.isInterval ? undefined : (named ?? (pair && `${pair[0].name}[${dimension}]`));
    const first = dimension - (dimension % LINES_IN_A_PLOT);
    const span = field.width > LINES_IN_A_PLOT ? `[${first}:${Math.min(first + LINES_IN_A_PLOT, field.width)}]` : "";
    const title = shared ?? (field.isInterval ? `${field.name} since the step before` : field.name + span);
    line.label = shared ? field.name : field.width > 1 ? `[${dimension}]` : "";
    let key = `${Boolean(shared)} ${title}`;
    while ((groups.get(key)?.lines.length ?? 0) >= LINES_IN_A_PLOT) key += "+";
    const group = groups.get(key) ?? { title, isPair: Boolean(shared), lines: [] };
    group.lines.push(line);
    groups.set(key, group);
  }
  return [...groups.values()];
}

/**
 * Of the finite values. Its ends keep their own type, as a time stamp may have more digits than a float.
 * @param {Line[]} lines
 */
export function extentOf(lines) {
  /** @type {(number | bigint | null)[]} */
  let [low, high] = [null, null];
  for (const { values } of lines) {
    for (let place = 0; place < values.length; place++) {
      const value = values[place];
      if (!Number.isFinite(Number(value))) continue;
      if (low === null || value < low) low = value;
      if (high === null || value > high) high = value;
    }
  }
  const type = lines.every((line) => line.field.type === lines[0].field.type) ? lines[0].field.type : "f8";
  /** @param {number | bigint} value */
  const above = (value) =>
    typeof value === "bigint" && typeof low === "bigint" ? Number(value - low) : Number(value) - Number(low);
  if (low === null || high === null) return { above, span: 0, isNarrow: false, text: "no finite value" };
  const span = above(high);
  // Four digits are enough only while they tell the two ends apart.
  const isShort = span > Math.abs(Number(high)) / 100;
  const [from, to] = [low, high].map((own) =>
    isShort && typeof own === "number" ? rounded(own, 4) : exactText(own, type),
  );
  return {
    above,
    span,
    isNarrow: span < Math.abs(Number(high)) / 1e4,
    text: span ? `${from} to ${to}` : `always ${from}`,
  };
}
