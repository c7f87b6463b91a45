// What the table can say of an episode, and how that is searched and sorted.
import { rounded, setup } from "page/dom.js";
import { state } from "page/state.js";

const ENOUGH_DISTINCT = 200;
const byName = new Intl.Collator("en", { numeric: true }).compare;

/** @typedef {{key: string, label: string, width: number, isNumber?: boolean, digits?: number}} Column */

/** @type {Column[]} Where not all fit, the first ones are shown. */
const COLUMNS = [
  { key: "name", label: "episode", width: 130 },
  { key: "suspect", label: "suspect", width: 136 },
  { key: "steps", label: "steps", width: 66, isNumber: true, digits: 15 },
  { key: "task", label: "task", width: 150 },
  { key: "return", label: "return", width: 96, isNumber: true, digits: 5 },
  { key: "note", label: "note", width: 110 },
  ...Object.keys(setup.scores).map((key) => {
    const label = key.slice("score.".length);
    return { key, label, width: Math.max(80, 30 + 7 * label.length), isNumber: true, digits: 3 };
  }),
  { key: "ending", label: "ending", width: 92 },
  { key: "split", label: "split", width: 66 },
  { key: "source", label: "source", width: 150 },
];

/** @param {Row} row @param {string} key */
export const numberOf = (row, key) => Number(row[key] ?? Number.NaN);

/** @param {Row} row @param {Column} column */
export function cellText(row, { key, digits }) {
  if (key === "suspect") return row.evidence.map((own) => setup.kinds[own.kind]).join(", ");
  const value = (key === "task" && row.newTask) || (row[key] ?? "");
  return typeof value === "number" && digits && !Number.isInteger(value) ? rounded(value, digits) : String(value);
}

/**
 * Values that differ must not all read the same.
 * @param {Column} column
 */
function withEnoughDigits(column) {
  const every = Math.ceil(state.rows.length / (10 * ENOUGH_DISTINCT));
  const values = [...new Set(state.rows.map((row) => numberOf(row, column.key)).filter(Number.isFinite))];
  const sample = values.length > 10 * ENOUGH_DISTINCT ? values.filter((_, place) => place % every === 0) : values;
  const wanted = Math.min(sample.length, ENOUGH_DISTINCT) * (column.key === "return" ? 1 : 0.5);
  let digits = column.digits ?? 17;
  while (digits < 17 && new Set(sample.map((value) => rounded(value, digits))).size < wanted) digits++;
  return { ...column, digits, width: Math.max(column.width, column.key === "steps" ? 0 : 44 + 8 * digits) };
}

/** Those that tell anything of these episodes. */
export function tellingColumns() {
  const { rows } = state;
  /** @param {Row} row @param {Column} column */
  const tells = (row, column) => {
    if (column.key === "source") return row.source !== rows[0].source;
    return column.key === "return" ? row.return : cellText(row, column);
  };
  const telling = COLUMNS.filter((column) => column.key === "name" || rows.some((row) => tells(row, column)));
  return telling.map((column) => (column.isNumber ? withEnoughDigits(column) : column));
}

/**
 * NaN and empty cells come last, whichever way they are sorted.
 * @param {Row[]} rows
 * @param {Column} column
 * @param {number} sign
 */
export function sorted(rows, column, sign) {
  if (column.isNumber) {
    const [known, others] = [false, true].map((is) =>
      rows.filter((row) => Number.isNaN(numberOf(row, column.key)) === is),
    );
    return [...known.sort((a, b) => sign * (numberOf(a, column.key) - numberOf(b, column.key)) || 0), ...others];
  }
  const texts = rows.map((row) => ({ row, text: cellText(row, column) }));
  return texts.sort((a, b) => +!a.text - +!b.text || sign * byName(a.text, b.text)).map(({ row }) => row);
}

/**
 * An episode matches if it has every word. The number at the end of an id counts whole, so run/1 is not run/12.
 * @param {string} query
 * @param {Column[]} columns
 * @returns {(row: Row) => boolean}
 */
export function matcher(query, columns) {
  const words = query.split(/\s+/).filter(Boolean);
  const patterns = words.map((word) => {
    const ending = /\/.*\d$/.test(word) ? "(?!\\d)" : "";
    return new RegExp(word.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&") + ending, "i");
  });
  const searched = columns.filter((column) => !column.isNumber);
  return (row) => {
    const text = patterns.length
      ? [...searched.map((column) => cellText(row, column)), row.task, row.oldNote].join(" ")
      : "";
    return patterns.every((pattern) => pattern.test(text));
  };
}
