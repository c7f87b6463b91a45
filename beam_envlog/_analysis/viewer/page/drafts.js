// Text that is typed and not yet saved. It is in the browser's storage at once, so it outlives a reload or the server.
import { button, setup } from "page/dom.js";
import { mark, send } from "page/marks.js";
import { announce, showProblem, state } from "page/state.js";

const PREFIX = `beam-envlog draft ${setup.name} `;
const PAUSE_MILLISECONDS = 400;

/**
 * @typedef {object} Draft
 * @property {string} source
 * @property {string} name
 * @property {TextMark} field
 * @property {string} text
 * @property {string[]} replaces It may replace only these texts, which its writer has seen or written.
 * @property {"typing" | "saving" | "waiting" | "disputed"} phase
 */

/** @type {Map<string, Draft>} */
const drafts = new Map();
/** @type {Map<string, number>} */
const timers = new Map();

/** @param {{source: string, name: string}} row @param {TextMark} field */
const keyOf = ({ source, name }, field) => PREFIX + JSON.stringify([source, name, field]);

/** @param {Draft} draft */
const rowOf = (draft) => state.rows.find((row) => row.name === draft.name && row.source === draft.source);

/** @param {Row} row @param {TextMark} field */
export const draftOf = (row, field) => drafts.get(keyOf(row, field));

/** @param {string} key */
function store(key) {
  try {
    if (drafts.has(key)) localStorage.setItem(key, JSON.stringify(drafts.get(key)));
    else localStorage.removeItem(key);
  } catch {
    // Without storage, the page still holds the text.
  }
}

/** @param {string} key */
function forget(key) {
  drafts.delete(key);
  store(key);
  showProblem(key, "");
  announce("marks");
}

/** @param {Row} row @param {TextMark} field @param {string} text */
export function type(row, field, text) {
  const key = keyOf(row, field);
  const replaces = [...new Set([...(drafts.get(key)?.replaces ?? []), row[field] ?? ""])];
  drafts.set(key, { source: row.source, name: row.name, field, text, replaces, phase: "typing" });
  store(key);
  showProblem(key, "");
  clearTimeout(timers.get(key));
  timers.set(
    key,
    setTimeout(() => save(row, field), PAUSE_MILLISECONDS),
  );
}

/** @param {Row} row @param {TextMark} field */
export async function save(row, field) {
  const key = keyOf(row, field);
  const draft = drafts.get(key);
  if (!draft || draft.phase === "saving") return;
  draft.phase = "saving";
  draft.replaces.push(draft.text.trim());
  store(key);
  const isSaved = await mark([row], { [field]: draft.text.trim() });
  if (drafts.get(key) !== draft) return; // More has been typed since.
  if (isSaved) return forget(key);
  draft.phase = "waiting";
  announce("marks");
}

/** Saves the drafts that could not be saved before, unless someone has changed the same text meanwhile. */
export function saveWaiting() {
  for (const [key, draft] of drafts) {
    const row = draft.phase === "waiting" && rowOf(draft);
    if (!row) continue;
    const saved = row[draft.field] ?? "";
    if (saved === draft.text.trim()) forget(key);
    else if (draft.replaces.includes(saved)) save(row, draft.field);
    else {
      draft.phase = "disputed";
      const what = `${draft.field === "note" ? "note" : "task"} of ${row.name}`;
      const choices = [button("Save mine", () => save(row, draft.field)), button("Discard mine", () => forget(key))];
      showProblem(key, `The ${what} is now “${saved}”, and yours was never saved: “${draft.text}”`, ...choices);
    }
  }
}

export function restoreDrafts() {
  try {
    for (const key of Object.keys(localStorage).filter((own) => own.startsWith(PREFIX))) {
      drafts.set(key, { ...JSON.parse(localStorage[key]), phase: "waiting" });
    }
  } catch {
    // Without storage, there are none.
  }
  addEventListener("pagehide", () => {
    for (const draft of drafts.values()) {
      const row = setup.isServed && draft.phase === "typing" && rowOf(draft);
      if (row) send([row], { [draft.field]: draft.text.trim() }).catch(() => {});
    }
  });
}
