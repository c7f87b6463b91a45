// The address holds the open episode and its step, so that a reload and Back keep the place.
import { state } from "page/state.js";

const PAUSE_MILLISECONDS = 500; // Browsers limit how often a page may change its address.
let writtenAt = 0;

/** @param {Row | null} row @param {number} step */
function addressOf(row, step) {
  if (!row) return location.href.split("#")[0];
  const namesakes = state.rows.filter((own) => own.name === row.name);
  const twin = namesakes.length > 1 ? `&twin=${namesakes.indexOf(row)}` : "";
  return `#episode=${encodeURIComponent(row.name).replaceAll("%2F", "/")}${twin}&step=${step}`;
}

/** The row is undefined if the address names one that is not known, or not yet. */
export function placeInAddress() {
  const query = new URLSearchParams(location.hash.slice(1));
  const name = query.get("episode");
  const row = name === null ? null : state.rows.filter((own) => own.name === name)[Number(query.get("twin"))];
  return { name, row, step: Math.round(Number(query.get("step"))) || 0 };
}

/** @param {Row | null} row */
export function noteEpisode(row) {
  if (placeInAddress().row !== row) history.pushState(null, "", addressOf(row, 0));
}

/** @param {Row} row @param {number} step @param {boolean} isPlaying */
export function noteStep(row, step, isPlaying) {
  if (row !== state.chosen || (isPlaying && performance.now() - writtenAt < PAUSE_MILLISECONDS)) return;
  writtenAt = performance.now();
  try {
    history.replaceState(null, "", addressOf(row, step));
  } catch {
    // The next step will be noted.
  }
}
