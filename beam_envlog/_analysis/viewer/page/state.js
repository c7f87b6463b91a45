// What the parts of the page share, and how they tell each other of a change.
import { byId, make, setup } from "page/dom.js";

export const state = {
  /** @type {Row[]} By their places. */
  rows: [],
  /** @type {Row[]} Those that the table lists, in its order. */
  listed: [],
  /** @type {Row | null} */
  chosen: null,
  isComplete: !setup.isServed,
};

/** @typedef {"rows" | "marks" | "listed" | "chosen"} Topic */
const changes = new EventTarget();

/** @param {Topic} topic */
export const announce = (topic) => changes.dispatchEvent(new Event(topic));

/** @param {Topic[]} topics @param {() => void} listener @param {AbortSignal} [signal] */
export function onChange(topics, listener, signal) {
  for (const topic of topics) changes.addEventListener(topic, () => listener(), { signal });
}

/** @param {Row | null} row */
export function choose(row) {
  if (row === state.chosen) return;
  state.chosen = row;
  announce("chosen");
}

/** @type {Map<string, {text: string, element: HTMLElement}>} */
const problems = new Map();

/**
 * Shows a problem above everything else, in place of the last one about that. An empty text removes it.
 * @param {string} about
 * @param {string} text
 * @param {HTMLElement[]} actions
 */
export function showProblem(about, text, ...actions) {
  if ((problems.get(about)?.text ?? "") === text) return;
  problems.get(about)?.element.remove();
  problems.delete(about);
  if (!text) return;
  const element = make("p", { className: about === "data" ? "mild" : "" }, make("span", {}, text), ...actions);
  problems.set(about, { text, element });
  byId("problems").prepend(element);
}
