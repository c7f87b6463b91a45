// Ticks, corrected tasks and notes. A server saves them to its file, and a report keeps them in the browser.
import { ask, update } from "page/backends.js";
import { counted, make, messageOf, setup } from "page/dom.js";
import { announce, showProblem, state } from "page/state.js";

const STORAGE_KEY = `beam-envlog ${setup.name}`;
const MOST_NAMED = 10;
const NO_STORAGE = "This browser keeps no ticks. Download the list before you leave the page.";
/** @type {Record<string, Marks>} By a row's entry, which the pieces of an episode share. */
let inBrowser = {};
/** @type {Promise<unknown>} */
let saving = Promise.resolve();
/** @type {Set<Row>} Those whose last change failed. */
const unsaved = new Set();

/**
 * Reports of earlier releases kept their marks without the episode's key.
 * @param {Row} row
 */
const keptMarks = ({ entry = [] }) => inBrowser[JSON.stringify(entry)] ?? inBrowser[JSON.stringify(entry.slice(0, 3))];

function readBrowser() {
  try {
    inBrowser = JSON.parse(localStorage.getItem(STORAGE_KEY) ?? "null") ?? inBrowser;
  } catch {
    showProblem("storage", NO_STORAGE);
  }
}

function showKeptMarks() {
  for (const row of state.rows) Object.assign(row, { ticked: false, newTask: "", note: "" }, keptMarks(row));
  announce("marks");
}

export function restoreMarks() {
  readBrowser();
  showKeptMarks();
}

/** @param {Row[]} rows @param {Marks} marks */
function keepInBrowser(rows, marks) {
  readBrowser(); // Another tab may have changed them.
  for (const row of rows) inBrowser[JSON.stringify(row.entry)] = { ...keptMarks(row), ...marks };
  try {
    localStorage.setItem(STORAGE_KEY, JSON.stringify(inBrowser));
  } catch {
    showProblem("storage", NO_STORAGE);
  }
  showKeptMarks();
}

/**
 * It is sent even if the page is being closed.
 * @param {Row[]} rows
 * @param {Marks} marks
 */
export async function send(rows, { ticked, newTask, note }) {
  const cells = { ticked: ticked === undefined ? undefined : ticked ? "yes" : "", task: newTask, note };
  const body = JSON.stringify({ places: rows.map((row) => row.place), cells });
  await ask("marks", { method: "POST", body, keepalive: body.length < 15_000 });
}

/** @param {string} cause */
function showUnsaved(cause) {
  const names = [...unsaved].map((row) => row.name);
  const what = names.length > MOST_NAMED ? counted(names.length, "episode") : names.join(", ");
  showProblem("saving", names.length ? `The change to ${what} was not saved. ${cause}` : "");
}

/**
 * The page shows only what has been saved. It gives whether that worked.
 * @param {Row[]} rows
 * @param {Marks | (() => Marks)} marks A function is called once earlier marks are saved.
 * @returns {Promise<boolean>}
 */
export function mark(rows, marks) {
  const saved = saving.then(async () => {
    const values = typeof marks === "function" ? marks() : marks;
    try {
      if (setup.isServed) await send(rows, values).then(update);
      else keepInBrowser(rows, values);
      for (const row of rows) unsaved.delete(row);
      showUnsaved("");
      return true;
    } catch (error) {
      for (const row of rows) unsaved.add(row);
      showUnsaved(messageOf(error));
      return false;
    } finally {
      announce("marks");
    }
  });
  saving = saved;
  return saved;
}

/** @param {Row} row */
export const toggle = (row) => mark([row], () => ({ ticked: !row.ticked }));

/**
 * The apostrophe keeps a spreadsheet from taking a text for a formula. The flags take it off again.
 * @param {string | number | null} value
 */
function asCell(value) {
  if (typeof value !== "string") return value ?? "";
  return `"${value.replace(new RegExp(`^${setup.formulaStart}`), "'").replaceAll('"', '""')}"`;
}

export function download() {
  const lines = state.rows
    .filter((row) => row.ticked || row.newTask || row.note)
    .map(({ entry = [], ticked, newTask = "", note = "" }) => [...entry, ticked ? "yes" : "no", newTask, note])
    .map((cells) => cells.map(asCell).join(","));
  const text = ["episode_id,source,num_steps,key,ticked,task,note", ...new Set(lines), ""].join("\n");
  make("a", { href: URL.createObjectURL(new Blob([text], { type: "text/csv" })), download: setup.ticksFile }).click();
}
