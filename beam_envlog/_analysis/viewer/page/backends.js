// Where episodes come from: the server, or this file. Both give the same things.
import { bytesOf, placeAtOrBefore, setup, stored } from "page/dom.js";
import { announce, state } from "page/state.js";

const FRAMES_IN_A_REQUEST = 8;
const MOST_HELD_REQUESTS = 120;

/** @param {string} path @param {RequestInit} [options] */
export async function ask(path, options) {
  const answer = await fetch(path, options).catch(() => null);
  if (!answer || answer.status === 403) {
    throw new Error("The server has stopped. Start view again, and open the address that it prints.");
  }
  if (!answer.ok) throw new Error(await answer.text());
  return answer;
}

/** @param {Row} row @returns {Promise<Episode>} */
export const detailsOf = async (row) =>
  setup.isServed ? (await ask(`episodes/${row.place}`)).json() : stored(`episode-${row.place}`);

/** @param {Row} row @param {Camera[]} cameras @returns {Frames} */
export const framesOf = (row, cameras) =>
  setup.isServed && cameras.length ? servedFrames(row, cameras) : storedFrames(cameras);

/** @param {Camera[]} cameras @returns {Frames} */
function storedFrames(cameras) {
  return {
    at: async (wanted) =>
      cameras.map(({ steps = [], frames = [] }) => {
        const place = Math.max(0, placeAtOrBefore(steps, wanted));
        return { file: new Blob([bytesOf(frames[place])]), step: steps[place] };
      }),
    prepare() {},
  };
}

/** @param {Row} row @param {Camera[]} cameras @returns {Frames} */
function servedFrames(row, cameras) {
  /** @type {Map<number, Promise<(Blob | null)[][]>>} */
  const requests = new Map();

  /** @param {number} start */
  async function fetchRun(start) {
    const stop = Math.min(start + FRAMES_IN_A_REQUEST, row.steps);
    const content = await (await ask(`episodes/${row.place}/frames/${start}/${stop}`)).arrayBuffer();
    let position = 0;
    const next = () => {
      const size = new DataView(content).getUint32(position, true);
      position += 4 + size;
      return size ? new Blob([new Uint8Array(content, position - size, size)]) : null;
    };
    return cameras.map(() => Array.from({ length: stop - start }, next));
  }

  /** @param {number} step */
  function runOf(step) {
    const start = step - (step % FRAMES_IN_A_REQUEST);
    const run = requests.get(start) ?? fetchRun(start);
    run.catch(() => requests.delete(start));
    requests.set(start, run);
    if (requests.size > MOST_HELD_REQUESTS) requests.delete([...requests.keys()][0]);
    return run;
  }

  return {
    at: async (step) => (await runOf(step)).map((files) => ({ file: files[step % FRAMES_IN_A_REQUEST], step })),
    // One run is asked for after another, so that the server's decoders never go back.
    async prepare(step) {
      const stop = Math.min(step + 4 * FRAMES_IN_A_REQUEST, row.steps);
      for (let ahead = step; ahead < stop; ahead += FRAMES_IN_A_REQUEST) await runOf(ahead).catch(() => {});
    },
  };
}

let seenChanges = 0;
/** @type {Promise<unknown>} */
let updating = Promise.resolve();
/** @type {(status: Status) => void} */
let showStatus = () => {};

/** @param {(status: Status) => void} listener */
export function onStatus(listener) {
  showStatus = listener;
}

async function fetchChanges() {
  /** @type {{next: number, status: Status, changes: {places: number[], columns: Record<string, any>}[]}} */
  const { next, status, changes } = await (await ask(`changes/${seenChanges}`)).json();
  for (const { places, columns } of changes) {
    for (const place of places) state.rows[place] ??= { place, name: "", index: 0, steps: 0, source: "", evidence: [] };
    for (const [key, values] of Object.entries(columns)) {
      for (const [n, place] of places.entries())
        state.rows[place][key] = Array.isArray(values) ? values[n] : values.all;
    }
  }
  const hasNews = !seenChanges || state.isComplete !== status.isDone;
  [seenChanges, state.isComplete] = [next, status.isDone];
  showStatus(status);
  if (hasNews || changes.some(({ columns }) => !("ticked" in columns))) announce("rows");
  if (changes.length) announce("marks");
}

/** Brings the rows up to date with what the server has found, and with the file of ticks. */
export function update() {
  updating = updating.then(fetchChanges, fetchChanges);
  return updating;
}
