// Where episodes come from: the server, or this file. Both give the same things.
const FRAMES_IN_A_REQUEST = 8;
const MOST_HELD_REQUESTS = 120;

async function ask(path, options) {
  const answer = await fetch(path, options).catch(() => null);
  if (!answer || answer.status === 403) throw new Error("The server has stopped. Start view again, and open the address that it prints.");
  if (!answer.ok) throw new Error(await answer.text());
  return answer;
}

const server = {
  details: async (row) => (await ask(`episodes/${row.place}`)).json(),

  // Gives, for a step, each camera's file and the step that it is from.
  frames(row, cameras) {
    const requests = new Map();
    const fetchRun = async (start) => {
      const stop = Math.min(start + FRAMES_IN_A_REQUEST, row.steps);
      const content = await (await ask(`episodes/${row.place}/frames/${start}/${stop}`)).arrayBuffer();
      let position = 0;
      return cameras.map(() => Array.from({ length: stop - start }, () => {
        const size = new DataView(content).getUint32(position, true);
        position += 4 + size;
        return size ? new Blob([new Uint8Array(content, position - size, size)]) : null;
      }));
    };
    const runOf = (step) => {
      const start = step - (step % FRAMES_IN_A_REQUEST);
      if (!requests.has(start)) {
        requests.set(start, fetchRun(start));
        requests.get(start).catch(() => requests.delete(start));
        if (requests.size > MOST_HELD_REQUESTS) requests.delete(requests.keys().next().value);
      }
      return requests.get(start);
    };
    return {
      at: async (step) => (cameras.length ? await runOf(step) : []).map((files) => ({ file: files[step % FRAMES_IN_A_REQUEST], step })),
      // One run is asked for after another, so that the server's decoders never go back.
      async prepare(step) {
        for (let ahead = 0; cameras.length && ahead < 4 && step + ahead * FRAMES_IN_A_REQUEST < row.steps; ahead++) {
          await runOf(step + ahead * FRAMES_IN_A_REQUEST).catch(() => {});
        }
      },
    };
  },
};

const thisFile = {
  details: async (row) => stored(`episode-${row.place}`),

  frames: (row, cameras) => ({
    at: async (wanted) => cameras.map(({ steps, frames }) => {
      const place = Math.max(0, placeAtOrBefore(steps, wanted));
      return { file: new Blob([bytesOf(frames[place])]), step: steps[place] };
    }),
    prepare() {},
  }),
};

const backend = setup.isServed ? server : thisFile;
const rows = [];
let [seenChanges, updating] = [0, Promise.resolve()];

// Brings the rows up to date with what the server has found, and gives its status.
function update() {
  const fetchChanges = async () => {
    const { next, status, changes } = await (await ask(`changes/${seenChanges}`)).json();
    for (const { places, columns } of changes) {
      for (const place of places) rows[place] ??= { place, evidence: [] };
      for (const [key, values] of Object.entries(columns)) {
        places.forEach((place, n) => (rows[place][key] = Array.isArray(values) ? values[n] : values.all));
      }
    }
    seenChanges = next;
    return { ...status, hasChanges: changes.length > 0 };
  };
  return (updating = updating.then(fetchChanges, fetchChanges));
}
