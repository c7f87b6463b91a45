// Starts the page, gives it its keys, and follows the server.
import { placeInAddress } from "page/address.js";
import { onStatus, update } from "page/backends.js";
import { byId, counted, grouped, messageOf, setText, setup, sleep, stored } from "page/dom.js";
import { restoreDrafts, saveWaiting } from "page/drafts.js";
import { backToTable, openNeighbour, openPlayer, startEpisodes } from "page/episode.js";
import { download, mark, restoreMarks, toggle } from "page/marks.js";
import { startScatter } from "page/scatter.js";
import { announce, choose, onChange, showProblem, state } from "page/state.js";
import { focusedRow, focusRow, startTable } from "page/table.js";

const LONGEST_PAUSE_MILLISECONDS = 700;
const TYPED_IN = "input[type=text], input[type=search], input[type=number]";

/** @type {Record<string, () => unknown>} */
const KEYS = {
  j: () => openNeighbour(1),
  k: () => openNeighbour(-1),
  x() {
    const row = focusedRow() ?? state.chosen;
    if (row) toggle(row);
  },
  " ": () => openPlayer()?.setPlaying(!openPlayer()?.isPlaying),
  arrowleft: () => openPlayer()?.stepBy(-1),
  arrowright: () => openPlayer()?.stepBy(1),
  "/": () => byId("search").focus(),
  escape: backToTable,
};

/** @param {KeyboardEvent} event */
function actionOf({ key = "", target, ctrlKey, metaKey, altKey }) {
  const name = key.toLowerCase();
  if (ctrlKey || metaKey || altKey || byId("review").hidden || !Object.hasOwn(KEYS, name)) return null;
  if (target instanceof HTMLElement && target.matches(TYPED_IN)) {
    if (name === "escape") return () => target.blur();
    if (name !== " " || target.id !== "step") return null;
  }
  return name === " " && !state.chosen ? null : KEYS[name];
}

/** @param {KeyboardEvent} event */
function onKey(event) {
  const action = actionOf(event);
  if (action) event.preventDefault(); // A button would take the release of Space for a click.
  const isHeld = event.repeat && (event.key === " " || event.key.toLowerCase() === "x");
  if (event.type === "keydown" && !isHeld) action?.();
}

function showMarks() {
  const ticked = state.rows.filter((row) => row.ticked).length;
  const labelled = state.rows.filter((row) => row.newTask || row.note).length;
  setText(byId("ticked"), `${grouped(ticked)} ticked${labelled ? `, ${grouped(labelled)} with a task or a note` : ""}`);
  const isFiltered = state.listed.length < state.rows.length;
  setText(byId("command-scope"), isFiltered ? "It writes all episodes that are not ticked, listed or not." : "");
}

/** @param {boolean} ticked */
function tickListed(ticked) {
  const rows = state.listed.filter((row) => Boolean(row.ticked) !== ticked);
  const question = `${ticked ? "Tick" : "Untick"} ${counted(rows.length, "episode")}? This cannot be undone.`;
  const isSure = rows.length < 2 || confirm(question);
  if (rows.length && isSure) mark(rows, { ticked });
}

async function copyCommand() {
  getSelection()?.selectAllChildren(byId("command"));
  const isCopied = await navigator.clipboard?.writeText(byId("command").textContent ?? "").then(
    () => true,
    () => false,
  );
  setText(byId("copy"), isCopied ? "Copied" : "Selected: copy it");
  await sleep(1500);
  setText(byId("copy"), "Copy the command");
}

/** @param {"review" | "statistics"} shown */
function showView(shown) {
  for (const name of ["review", "statistics"]) {
    byId(name).hidden = name !== shown;
    byId(`to-${name}`).ariaPressed = String(name === shown);
  }
}

function followAddress() {
  const { name, row, step } = placeInAddress();
  showProblem("address", row === undefined && state.isComplete ? `There is no episode ${name} here.` : "");
  if (row === state.chosen) openPlayer()?.seek(step);
  else if (row !== undefined) choose(row);
}

/** @param {Status} status */
function showStatus(status) {
  const progress = `Looking for suspects: ${grouped(status.looked)} of ${grouped(status.total)} done.`;
  setText(byId("headline"), status.headline ?? counted(state.rows.length, "episode"));
  setText(byId("progress"), status.isDone ? "" : progress);
  setText(byId("remarks"), status.remarks ?? "");
  setText(byId("command"), status.command);
  setText(byId("command-remark"), status.command ? status.commandRemark : "Trying the command…");
  byId("copy").hidden = byId("command").hidden = !status.command;
  if (status.statistics !== undefined) byId("statistics").innerHTML = status.statistics; // The server has escaped it.
  showProblem("data", status.problems.join("\n"));
  showProblem("file", status.fileProblem);
  showProblem(
    "command",
    status.refusal && !status.fileProblem ? `The command would be refused: ${status.refusal}` : "",
  );
}

/** It never ends, since another tab or an editor may change the marks. */
async function followServer() {
  onStatus(showStatus);
  for (let pause = 50; ; pause = Math.min(LONGEST_PAUSE_MILLISECONDS, 2 * pause)) {
    try {
      await update();
      showProblem("server", "");
      saveWaiting();
    } catch (error) {
      showProblem("server", `${messageOf(error)} Until then, nothing is saved.`);
    }
    await sleep(pause);
  }
}

function startReport() {
  /** @type {{rows: Row[], counts: Record<string, number>}} */
  const report = stored("rows");
  state.rows = report.rows.map((row, place) => ({ ...row, place }));
  startTable(report.counts);
  announce("rows");
  restoreMarks();
  saveWaiting();
  for (const event of ["pageshow", "storage"]) addEventListener(event, restoreMarks);
}

byId("download").hidden = setup.isServed;
byId("download").onclick = download;
byId("copy").onclick = copyCommand;
byId("tick-shown").onclick = () => tickListed(true);
byId("untick").onclick = () => tickListed(false);
byId("to-review").onclick = () => showView("review");
byId("to-statistics").onclick = () => showView("statistics");
byId("search").onkeydown = (event) => {
  if (event.key !== "Enter" || !state.listed.length) return;
  event.preventDefault(); // Otherwise it would press the button that gets the focus.
  choose(state.listed[0]);
  byId("search").blur();
  focusRow(state.listed[0]);
};
addEventListener("keydown", onKey);
addEventListener("keyup", onKey);
addEventListener("popstate", followAddress);
onChange(["marks", "rows", "listed"], showMarks);
restoreDrafts();
startEpisodes();
startScatter();
if (setup.isServed) {
  startTable();
  followServer();
} else startReport();
onChange(["rows"], () => state.chosen || followAddress());
followAddress();
