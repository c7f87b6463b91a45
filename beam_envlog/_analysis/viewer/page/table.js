// The table of episodes. Only the rows in sight are elements, so it holds any number.
import { cellText, matcher, sorted, tellingColumns } from "page/columns.js";
import { button, byId, counted, grouped, make, setOptions, setText, setup } from "page/dom.js";
import { toggle } from "page/marks.js";
import { announce, choose, onChange, state } from "page/state.js";

/** @typedef {import("page/columns.js").Column} Column */

const ROW_PIXELS = 30;
const SPARE_ROWS = 40;
const TICK_PIXELS = 36;

/** @type {Record<string, {label: string, has: (row: Row) => unknown}>} */
const KINDS = {
  all: { label: "All", has: () => true },
  ticked: { label: "Ticked", has: (row) => row.ticked },
  kept: { label: "Not ticked", has: (row) => !row.ticked },
  corrected: { label: "Corrected", has: (row) => row.newTask },
  noted: { label: "Noted", has: (row) => row.note },
};
for (const [kind, label] of Object.entries(setup.kinds)) {
  KINDS[kind] = { label, has: (row) => row.evidence.some((own) => own.kind === kind) };
}

const list = byId("list");
const table = /** @type {HTMLTableElement} */ (byId("episodes"));
const search = /** @type {HTMLInputElement} */ (byId("search"));
const sorting = /** @type {HTMLSelectElement} */ (byId("sort"));
const spacers = [0, 1].map(() => make("tr", { className: "spacer", ariaHidden: "true" }, make("td", {})));
/** @type {Map<Row, HTMLTableRowElement>} */
const drawn = new Map();
/** @type {{kind: string, key: string, sign: number, columns: Column[], shown: Column[]}} */
const view = { kind: setup.firstShown ?? "all", key: "", sign: 1, columns: [], shown: [] };
/** @type {Record<string, number>} A report may hold only some of the suspects that were counted. */
let countsOfAll = {};

export const columnsOfTable = () => view.columns;

/** The row whose tick or name has the focus. */
export const focusedRow = () => [...drawn].find(([, element]) => element.contains(document.activeElement))?.[0];

/** @param {Row} row */
export const focusRow = (row) => drawn.get(row)?.querySelector("button")?.focus({ preventScroll: true });

/** @param {string} key @param {number} sign */
export function sortBy(key, sign = view.key === key ? -view.sign : 1) {
  Object.assign(view, { key, sign });
  startAgain();
}

function startAgain() {
  list.scrollTop = 0;
  fill();
}

function showKinds() {
  for (const [kind, { label, has }] of Object.entries(KINDS)) {
    const press = () => {
      view.kind = view.kind === kind ? "all" : kind;
      startAgain();
    };
    const className = kind in setup.kinds ? "chip alarm" : "chip";
    const chip =
      byId(`kind-${kind}`) ?? byId("kinds").appendChild(button("", press, { id: `kind-${kind}`, className }));
    const count = state.rows.filter(has).length;
    const ofAll = countsOfAll[kind] > count ? ` of ${grouped(countsOfAll[kind])}` : "";
    setText(chip, `${label}: ${grouped(count)}${ofAll}`);
    chip.hidden = view.kind !== kind && kind !== "all" && (!count || (kind === "kept" && count === state.rows.length));
    chip.ariaPressed = String(view.kind === kind);
  }
}

/** No column is ever cut off. Those that do not fit can still be sorted by, which brings them in. */
function fitColumns() {
  let room = list.clientWidth - TICK_PIXELS;
  const isNeeded = (/** @type {Column} */ column) => column.key === "name" || column.key === view.key;
  const fitting = [...view.columns.filter(isNeeded), ...view.columns.filter((column) => !isNeeded(column))].filter(
    (column) => {
      const fits = isNeeded(column) || column.width <= room;
      room -= fits ? column.width : 0;
      return fits;
    },
  );
  const shown = view.columns.filter((column) => fitting.includes(column));
  const focused = focusedRow();
  const isSame =
    String(shown.map((own) => [own.key, own.width])) === String(view.shown.map((own) => [own.key, own.width]));
  view.shown = shown;
  if (!isSame) {
    drawn.clear();
    const headings = shown.map(({ key, label, width, isNumber }) => {
      const sorter = button(label, () => sortBy(key), { title: setup.scores[key] ?? "" });
      const heading = make("th", { scope: "col", className: isNumber ? "number" : "" }, sorter);
      if (key !== "task" && (key !== "name" || shown.some((own) => own.key === "task")))
        heading.style.width = `${width}px`;
      return heading;
    });
    table.tHead?.rows[0].replaceChildren(
      make("th", { scope: "col", className: "tick", ariaLabel: "Ticked" }),
      ...headings,
    );
  }
  for (const [place, { key }] of shown.entries()) {
    const direction = view.sign > 0 ? "ascending" : "descending";
    table.rows[0].cells[place + 1].ariaSort = key === view.key ? direction : null;
  }
  draw();
  if (focused && !isSame) focusRow(focused);
}

/** @param {string} query */
function whyNoRows(query) {
  if (view.kind !== "all")
    return `No episode of this kind${query && ` matches “${query}”`}. Press All to list every one.`;
  if (!state.isComplete) return "No episode so far. More are being looked at.";
  if (!query) return "There are no episodes to show.";
  if (state.rows.length >= (setup.total ?? 0)) return `No episode matches “${query}”.`;
  const held = `This file holds ${grouped(state.rows.length)} of ${counted(setup.total ?? 0, "episode")}`;
  return `${held}, and none of them matches “${query}”. To search all, run: ${setup.viewCommand}`;
}

function fill() {
  const query = search.value.trim();
  const matches = matcher(query, view.columns);
  const rows = state.rows.filter((row) => KINDS[view.kind].has(row) && matches(row));
  const column = view.columns.find((own) => own.key === view.key);
  // A server's suspects come one by one, and must not move the rows under the user's hand.
  const rank = (/** @type {Row} */ row) => (setup.isServed || !row.evidence.length ? 1 : 0);
  rows.sort((a, b) => rank(a) - rank(b) || a.index - b.index);
  const inOrder = column ? sorted(rows, column, view.sign) : rows;
  state.listed = [...inOrder.filter((row) => row.name === query), ...inOrder.filter((row) => row.name !== query)];
  setText(byId("no-rows"), state.listed.length ? "" : whyNoRows(query));
  sorting.value = column ? `${view.sign} ${view.key}` : "";
  showKinds();
  fitColumns();
  announce("listed");
}

function chooseColumns() {
  view.columns = tellingColumns();
  const orders = view.columns.flatMap(({ key, label }) => [
    [`1 ${key}`, `${label} ↑`],
    [`-1 ${key}`, `${label} ↓`],
  ]);
  setOptions(sorting, [["", "Sort by"], ...orders]);
}

/** @param {Row} row */
function newRow(row) {
  const box = make("input", { type: "checkbox", autocomplete: "off", ariaLabel: `Tick ${row.name}` });
  box.onchange = () => toggle(row);
  const cells = view.shown.map(({ key, isNumber }) => {
    const content = key === "name" ? make("button", { type: "button" }, make("bdi", {})) : make("bdi", {});
    return make("td", { className: isNumber ? "number" : key }, content);
  });
  const element = make("tr", {}, make("td", { className: "tick" }, make("label", {}, box)), ...cells);
  element.onclick = ({ target }) => {
    if (target instanceof Node && element.cells[0].contains(target)) return;
    choose(row);
    focusRow(row);
  };
  drawn.set(row, element);
  return element;
}

/** @param {Row} row */
function rowElement(row) {
  const element = drawn.get(row) ?? newRow(row);
  for (const box of element.querySelectorAll("input")) box.checked = Boolean(row.ticked);
  element.ariaCurrent = row === state.chosen ? "true" : null;
  element.className = `${row.ticked ? "ticked" : ""} ${row.evidence.length ? "suspected" : ""} ${row.newTask ? "corrected" : ""}`;
  for (const [place, text] of element.querySelectorAll("bdi").entries()) {
    const column = view.shown[place];
    setText(text, cellText(row, column).slice(0, 500));
    const whole = column.isNumber ? String(row[column.key] ?? "") : cellText(row, column);
    element.cells[place + 1].title = column.key === "suspect" ? row.evidence.map((own) => own.text).join("\n") : whole;
  }
  return element;
}

/** Rows that stay in sight are left where they are, so that they keep the focus. */
function draw() {
  const body = table.tBodies[0];
  const top = Math.min(Math.floor(list.scrollTop / ROW_PIXELS), state.listed.length);
  const start = Math.max(0, top - SPARE_ROWS);
  const inSight = state.listed.slice(start, top + Math.ceil(innerHeight / ROW_PIXELS) + SPARE_ROWS);
  const wanted = [spacers[0], ...inSight.map(rowElement), spacers[1]];
  spacers[0].style.height = `${start * ROW_PIXELS}px`;
  spacers[1].style.height = `${(state.listed.length - start - inSight.length) * ROW_PIXELS}px`;
  for (const element of [...body.rows]) if (!wanted.includes(element)) element.remove();
  for (const [place, element] of wanted.entries()) {
    if (body.rows[place] !== element) body.insertBefore(element, body.rows[place] ?? null);
  }
  for (const row of drawn.keys()) if (!inSight.includes(row)) drawn.delete(row);
}

/** @param {Row} row */
export function scrollToRow(row) {
  const top = state.listed.indexOf(row) * ROW_PIXELS;
  if (top >= 0) list.scrollTop = Math.min(top, Math.max(list.scrollTop, top + 2 * ROW_PIXELS - list.clientHeight));
  fitColumns();
}

/** @param {Record<string, number>} counts */
export function startTable(counts = {}) {
  countsOfAll = counts;
  onChange(["rows"], () => {
    chooseColumns();
    fill();
  });
  // A row that a mark takes out of the list stays until the list is asked for again, or the next key would hit another.
  onChange(["marks"], () => {
    const isListed = new Set(state.listed);
    const matches = matcher(search.value, view.columns);
    chooseColumns();
    const added = state.rows.filter((row) => !isListed.has(row) && KINDS[view.kind].has(row) && matches(row));
    state.listed = [...state.listed, ...added];
    if (added.length) setText(byId("no-rows"), "");
    showKinds();
    fitColumns();
  });
  search.oninput = startAgain;
  sorting.onchange = () => sortBy(sorting.value.split(" ")[1] ?? "", Number(sorting.value.split(" ")[0]));
  list.onscroll = draw;
  new ResizeObserver(fitColumns).observe(list);
}
