// The table of episodes. Only the rows in sight are elements, so it holds any number.
const ROW_PIXELS = 28;
const SPARE_ROWS = 40;
const COLUMNS = { suspect: "suspect", name: "episode", steps: "steps", return: "return", task: "task", ending: "ending", split: "split", source: "source" };
const table = { kind: null, score: null, key: null, sign: 1, shown: [], columns: [], isComplete: !setup.isServed, drawn: new Map() };
const byName = new Intl.Collator("en", { numeric: true }).compare;

const scoreName = (key) => key.slice("score.".length);

function cellText(row, key) {
  if (key === "suspect") return row.evidence.map((own) => setup.kinds[own.kind]).join(", ");
  if (key in setup.scores) return typeof row[key] === "number" ? String(+row[key].toPrecision(3)) : "";
  if (key === "return" && typeof row.return === "number") return String(+row.return.toPrecision(5));
  return String((key === "task" && row.newTask) || (row[key] ?? ""));
}

function chooseColumns() {
  const tells = (row, key) => (key === "source" ? row.source !== rows[0].source : key === "return" ? row.return : cellText(row, key));
  const columns = Object.keys(COLUMNS).filter((key) => key === "name" || rows.some((row) => tells(row, key)));
  if (table.score) columns.splice(columns.indexOf("name") + 1, 0, table.score);
  if (String(columns) === String(table.columns)) return;
  table.columns = columns;
  table.drawn.clear();
  const headings = columns.map((key) => make("th", { scope: "col", className: key }, make("button", { onclick: () => sortBy(key) }, COLUMNS[key] ?? scoreName(key))));
  byId("episodes").tHead.rows[0].replaceChildren(make("th", { scope: "col", className: "tick" }, "tick"), ...headings);
}

function showKinds(counts) {
  for (const [kind, title] of Object.entries(setup.kinds)) {
    const choose = () => {
      table.kind = table.kind === kind ? null : kind;
      for (const other of byId("kinds").children) other.ariaPressed = String(other.id === `kind-${table.kind}`);
      fillTable();
    };
    const button = byId(`kind-${kind}`) ?? byId("kinds").appendChild(make("button", { id: `kind-${kind}`, ariaPressed: "false", onclick: choose }));
    Object.assign(button, { textContent: `${title}: ${grouped(counts[kind] ?? 0)}`, hidden: !counts[kind] && table.kind !== kind });
  }
}

function sortBy(key) {
  Object.assign(table, { sign: table.key === key ? -table.sign : 1, key });
  fillTable();
}

// The table has room for one score at a time.
function sortByScore(key) {
  table.score = key;
  sortBy(key);
}

// NaN and empty cells come last, whichever way the table is sorted.
function sorted(chosen) {
  const { key, sign } = table;
  // A server's suspects come one by one, and must not move the rows under the user's hand.
  if (key === null) return chosen.sort((a, b) => (setup.isServed ? 0 : Math.sign(b.evidence.length) - Math.sign(a.evidence.length)) || a.index - b.index);
  const isNumber = key === "steps" || key === "return" || key in setup.scores;
  const keyed = chosen.map((row) => [isNumber ? Number(key in setup.scores ? (row[key] ?? NaN) : row[key]) : cellText(row, key), row]);
  const isMissing = ([value]) => value === "" || Number.isNaN(value);
  const compare = isNumber ? ([a], [b]) => (a > b) - (a < b) : ([a], [b]) => byName(a, b);
  return [...keyed.filter((own) => !isMissing(own)).sort((a, b) => sign * compare(a, b)), ...keyed.filter(isMissing)].map(([, row]) => row);
}

function whyNoRows(query) {
  if (table.kind && query) return `No suspect of this kind matches “${query}”. Press the kind again to search all episodes.`;
  if (!table.isComplete) return "No episode so far. More are being looked at.";
  if (!query) return "There are no episodes to show.";
  if (setup.isServed || rows.length >= setup.total) return `No episode matches “${query}”.`;
  return `This file holds ${grouped(rows.length)} of ${counted(setup.total, "episode")}, and none of them matches “${query}”. To search all, run: ${setup.viewCommand}`;
}

function fillTable() {
  chooseColumns();
  const query = byId("search").value.trim();
  const words = query.toLowerCase().split(/\s+/).filter(Boolean);
  const hasWords = (row) => {
    const text = [...table.columns.map((key) => cellText(row, key)), row.note ?? ""].join(" ").toLowerCase();
    return words.every((word) => text.includes(word));
  };
  const chosen = sorted(rows.filter((row) => (!table.kind || row.evidence.some((own) => own.kind === table.kind)) && (!query || hasWords(row))));
  table.shown = query ? [...chosen.filter((row) => row.name === query), ...chosen.filter((row) => row.name !== query)] : chosen;
  byId("no-rows").textContent = table.shown.length ? "" : whyNoRows(query);
  for (const heading of byId("episodes").tHead.rows[0].cells) {
    heading.ariaSort = heading.className === table.key ? (table.sign > 0 ? "ascending" : "descending") : null;
  }
  drawTable();
}

function rowElement(row) {
  if (!table.drawn.has(row)) {
    const box = make("input", { type: "checkbox", autocomplete: "off", ariaLabel: `Tick ${row.name}`, onchange: () => mark([row], { ticked: box.checked }) });
    const cells = table.columns.map((key) => make("td", { className: key }, key === "name" ? make("button", {}, make("bdi", {}, row.name)) : make("bdi", {})));
    table.drawn.set(row, make("tr", { onclick: (event) => event.target !== box && openEpisode(row) }, make("td", {}, box), ...cells));
  }
  const element = table.drawn.get(row);
  element.querySelector("input").checked = Boolean(row.ticked);
  element.ariaCurrent = row === chosenRow ? "true" : null;
  table.columns.forEach((key, place) => {
    const cell = element.cells[place + 1];
    cell.querySelector("bdi").textContent = cellText(row, key);
    cell.title = key === "suspect" ? row.evidence.map((own) => own.text).join("\n") : cellText(row, key);
  });
  return element;
}

const spacers = [0, 1].map(() => make("tr", { className: "spacer", ariaHidden: "true" }, make("td", {})));

// Rows that stay in sight are left where they are, so that they keep the focus.
function drawTable() {
  const body = byId("episodes").tBodies[0];
  const top = Math.min(Math.floor(byId("list").scrollTop / ROW_PIXELS), table.shown.length);
  const start = Math.max(0, top - SPARE_ROWS);
  const inSight = table.shown.slice(start, top + Math.ceil(innerHeight / ROW_PIXELS) + SPARE_ROWS);
  const wanted = [spacers[0], ...inSight.map(rowElement), spacers[1]];
  [start, table.shown.length - start - inSight.length].forEach((count, side) => (spacers[side].style.height = `${count * ROW_PIXELS}px`));
  for (const element of [...body.rows]) if (!wanted.includes(element)) element.remove();
  wanted.forEach((element, place) => body.rows[place] === element || body.insertBefore(element, body.rows[place] ?? null));
  for (const row of table.drawn.keys()) if (!inSight.includes(row)) table.drawn.delete(row);
}

function scrollToRow(row) {
  const [list, top] = [byId("list"), table.shown.indexOf(row) * ROW_PIXELS];
  if (top >= 0) list.scrollTop = Math.min(top, Math.max(list.scrollTop, top + 2 * ROW_PIXELS - list.clientHeight));
  drawTable();
}
