// The chosen episode: its marks, what speaks against it, and its player.
import { noteEpisode, noteStep, placeInAddress } from "page/address.js";
import { detailsOf } from "page/backends.js";
import { cellText } from "page/columns.js";
import { button, byId, counted, grouped, make, messageOf, setText, setup } from "page/dom.js";
import { draftOf, save, type } from "page/drafts.js";
import { mark, toggle } from "page/marks.js";
import { Player } from "page/player.js";
import { choose, onChange, state } from "page/state.js";
import { columnsOfTable, focusedRow, focusRow, scrollToRow, sortBy } from "page/table.js";

const pane = byId("episode");
let closing = new AbortController();
/** @type {Player | null} */
let player = null;
/** @type {Row | null} */
let lastOpened = null;
let opening = Promise.resolve();

export const openPlayer = () => player;

/** @param {number} by */
export function openNeighbour(by) {
  const place = state.listed.indexOf(/** @type {Row} */ (state.chosen ?? focusedRow()));
  const row = state.listed[place < 0 ? 0 : place + (state.chosen ? by : 0)];
  if (row) choose(row);
}

export function backToTable() {
  choose(null);
  if (lastOpened) focusRow(lastOpened);
}

/** @param {Row} row @param {TextMark} field @param {string} label */
function textInput(row, field, label) {
  const input = make("input", { type: "text", autocomplete: "off", maxLength: 2000, ariaLabel: label });
  const status = make("span", { className: "unsaved", role: "status" });
  const show = () => {
    const draft = draftOf(row, field);
    const saved = row[field] ?? "";
    // A space that was just typed stays, though it is not saved.
    if (draft ? input.value !== draft.text : input.value.trim() !== saved) input.value = draft?.text ?? saved;
    input.placeholder = (field === "newTask" ? row.task : row.oldNote)?.slice(0, 200) ?? "";
    setText(status, !draft ? "" : draft.phase === "typing" || draft.phase === "saving" ? "Saving…" : "Not saved");
  };
  input.oninput = () => {
    type(row, field, input.value);
    show();
  };
  input.onchange = () => save(row, field);
  input.onkeydown = (event) => void (event.key === "Enter" && !event.isComposing && pane.focus());
  return { element: make("label", { className: "field" }, make("span", {}, label), input, status), show };
}

/**
 * It offers the corrected task to the other episodes that were recorded with the same one, and still have it.
 * @param {Row} row
 */
function correctingAll(row) {
  const alike = () => state.rows.filter((own) => own.task === row.task && !own.newTask);
  const element = button("", async () => {
    await save(row, "newTask");
    const question = `Give ${counted(alike().length, "more episode")} the task “${row.newTask}”?`;
    if (confirm(question)) mark(alike(), () => ({ newTask: row.newTask }));
  });
  const show = () => {
    const count = row.newTask && state.isComplete ? alike().length : 0;
    element.hidden = !count;
    element.title = `Those with the task “${row.task}”`;
    setText(element, `Also correct the other ${grouped(count)}`);
  };
  return { element, show };
}

/**
 * The marks need no frame, so they work while the episode is still being read.
 * @param {Row} row
 */
function heading(row) {
  const box = make("input", { type: "checkbox", autocomplete: "off" });
  box.onchange = () => toggle(row); // The box does not yet show an earlier change that is still being saved.
  // The button comes and goes, so it is last: Tab always leads from the task to the note.
  const parts = [textInput(row, "newTask", "Corrected task"), textInput(row, "note", "Note"), correctingAll(row)];
  const show = () => {
    box.checked = Boolean(row.ticked);
    for (const part of parts) part.show();
  };
  onChange(["marks", "rows"], show, closing.signal);
  show();
  const neighbours = [button("Previous", () => openNeighbour(-1)), button("Next", () => openNeighbour(1))];
  const title = make(
    "div",
    { className: "bar title" },
    button("‹ Table", backToTable),
    make("h2", {}, row.name),
    make("label", { className: "exclude" }, box, "Tick to exclude"),
    make("span", { className: "segments" }, ...neighbours),
  );
  return [title, make("div", { className: "bar marks" }, ...parts.map((part) => part.element))];
}

/** @param {Row} row @param {Evidence} evidence @param {HTMLElement} body */
async function goTo(row, evidence, body) {
  const { field, dimension, step, repeats } = evidence;
  if (repeats) {
    const original =
      state.rows.find((own) => own.name === repeats) ?? state.rows.find((own) => own.name.startsWith(`${repeats}#`));
    if (original) choose(original);
    else if (player) setText(player.status, `${repeats} is not in this file. To see it, run: ${setup.viewCommand}`);
    return;
  }
  await opening; // The evidence can be clicked while the episode is still being read.
  if (row !== state.chosen) return;
  const find = () => player?.cameras.each.find((own) => own.name === field)?.element ?? player?.plots.pointAt(evidence);
  // The server adds the lines that evidence points at, and may have found this since it sent the episode.
  if (!find() && dimension !== undefined && setup.isServed) await read(row, body, step ?? 0);
  if (row !== state.chosen) return;
  player?.setPlaying(false);
  if (step !== undefined) player?.seek(step);
  document.querySelector(".pointed")?.classList.remove("pointed");
  find()?.classList.add("pointed");
  find()?.scrollIntoView({ block: "nearest" });
}

/** @param {Row} row @param {HTMLElement} body */
function evidenceOf(row, body) {
  const element = make("div", { className: "evidence" });
  /** @type {Evidence[] | null} */
  let shown = null;
  const show = () => {
    if (shown === row.evidence) return;
    shown = row.evidence;
    element.replaceChildren(
      ...shown.map((own) => button(`${setup.kinds[own.kind]}: ${own.text}`, () => goTo(row, own, body))),
    );
  };
  onChange(["rows"], show, closing.signal);
  show();
  return element;
}

/** @param {Row} row */
function scoresOf(row) {
  const element = make("div", { className: "bar scores" });
  const show = () => {
    const scored = columnsOfTable().filter((column) => column.key in setup.scores && cellText(row, column));
    const chips = scored.map((column) => {
      const more = { className: "chip", title: `${setup.scores[column.key]} Click to sort by it.` };
      return button(`${column.label} ${cellText(row, column)}`, () => sortBy(column.key), more);
    });
    element.replaceChildren(...chips);
  };
  onChange(["rows"], show, closing.signal);
  show();
  return element;
}

/** @param {Episode} episode */
function whatIsLeftOut({ cameras, fields, notShown }) {
  const notes = cameras
    .filter(({ steps, count }) => steps && steps.length < (count ?? 0))
    .slice(0, 1)
    .map(
      ({ steps = [], count = 0 }) =>
        `This file holds only ${grouped(steps.length)} of the ${counted(count, "frame")} of a camera.`,
    );
  if (fields.some((field) => field.isThinned))
    notes.push("The plots hold only the lowest and the highest value of each stretch of steps.");
  const command =
    notes.length && !setup.isServed ? [" To see every step, run: ", make("code", {}, setup.viewCommand ?? "")] : [];
  for (const { name, dimensions, width } of fields) {
    if (dimensions.length < width)
      notes.push(`Of ${name}, ${dimensions.length} of ${grouped(width)} numbers are drawn.`);
  }
  if (notShown.length) notes.push(`Not shown: ${notShown.join(", ")}.`);
  return make("p", { className: "notice", hidden: !notes.length }, notes.join(" "), ...command);
}

/**
 * It never moves the focus, as the user may be typing elsewhere by the time that the episode comes.
 * @param {Row} row
 * @param {HTMLElement} body
 * @param {number} step
 */
async function read(row, body, step) {
  const { signal } = closing;
  try {
    const episode = await detailsOf(row);
    if (signal.aborted) return;
    player?.close();
    player = new Player(row, episode, (own, isPlaying) => noteStep(row, own, isPlaying));
    const ending = episode.hasFiller ? " Its last step has only the closing observation." : "";
    const origin = make(
      "p",
      { className: "quiet" },
      `Episode ${row.index}${row.source ? ` of ${row.source}` : ""}.${ending}`,
    );
    const metadata = episode.metadata ? [make("h3", {}, "Metadata"), make("pre", {}, episode.metadata)] : [];
    const [pictures, texts] = [player.cameras.element, player.texts.element];
    const numbers = [whatIsLeftOut(episode), scoresOf(row), player.plots.element, ...metadata, origin];
    const panes = episode.cameras.length
      ? [make("div", { className: "pictures" }, pictures, texts), make("div", { className: "numbers" }, ...numbers)]
      : [make("div", { className: "numbers" }, texts, ...numbers)];
    body.replaceChildren(make("div", { className: "stage" }, ...panes), player.controls);
    player.seek(step);
  } catch (error) {
    if (signal.aborted) return;
    const again = button("Try again", () => read(row, body, step));
    body.replaceChildren(make("p", { className: "waiting alarm" }, messageOf(error), " ", again));
  }
}

function showChosen() {
  // The old episode goes at once, so that no key or click meant for the new one reaches it.
  const row = state.chosen;
  const hadFocus = focusedRow() || pane.contains(document.activeElement);
  if (document.activeElement instanceof HTMLElement && hadFocus) document.activeElement.blur();
  closing.abort();
  closing = new AbortController();
  player?.close();
  player = null;
  const { row: inAddress, step } = placeInAddress();
  noteEpisode(row);
  pane.hidden = !row;
  lastOpened = row ?? lastOpened;
  if (row) {
    const body = make("div", { className: "body" }, make("p", { className: "waiting quiet" }, `Reading ${row.name}…`));
    pane.replaceChildren(...heading(row), evidenceOf(row, body), body);
    opening = read(row, body, inAddress === row ? step : 0);
  } else pane.replaceChildren();
  if (lastOpened) scrollToRow(lastOpened);
  if (row && hadFocus) focusRow(row);
}

export const startEpisodes = () => onChange(["chosen"], showChosen);
