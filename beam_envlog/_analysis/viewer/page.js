"use strict";
// Text from the data reaches the page only as text nodes.
const byId = (id) => document.getElementById(id);
const stored = (id) => JSON.parse(byId(id).textContent);
const { rows, kinds, fps, excluded } = stored("rows");
const COLUMNS = { name: "episode", source: "source", suspect: "suspect", steps: "steps", return: "return", ending: "ending", split: "split", task: "task" };
const tellsApart = (row, key) => (key === "source" ? row.source !== rows[0].source : row[key] !== null && String(row[key]));
const shownColumns = Object.keys(COLUMNS).filter((key) => rows.some((row) => tellsApart(row, key)));
const ticked = new Set();
const view = { kind: null, key: null, sign: 1, shown: [], stop: () => {} };

function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function shape(tag, attributes) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

const number = (value) => (value === null ? "NaN" : value.toLocaleString("en", { maximumSignificantDigits: 4 }));
const suspicions = (row) => row.suspect.map((kind) => kinds[kind].title).join(", ");
const cellText = (row, key) => (key === "suspect" ? suspicions(row) : key === "return" ? number(row[key]) : String(row[key] ?? ""));

function buildTable() {
  const headings = shownColumns.map((key) => {
    const heading = make("th", { scope: "col" }, make("button", { onclick: () => sortBy(key, heading) }, COLUMNS[key]));
    return heading;
  });
  byId("episodes").tHead.rows[0].append(make("th", { scope: "col" }, "tick"), ...headings);
  rows.forEach((row, place) => {
    row.box = make("input", { type: "checkbox", ariaLabel: `Tick ${row.name}`, onchange: () => tick([row], row.box.checked) });
    const cells = shownColumns.map((key) => make("td", { className: key }, key === "name" ? make("button", {}, row.name) : cellText(row, key)));
    row.element = make("tr", {}, make("td", {}, row.box), ...cells);
    row.element.addEventListener("click", (event) => event.target !== row.box && show(row, place));
    row.text = shownColumns.map((key) => cellText(row, key)).join(" ").toLowerCase();
  });
  for (const [kind, { title, count }] of Object.entries(kinds)) {
    const button = make("button", { ariaPressed: "false" }, `${title}: ${count.toLocaleString("en")}`);
    button.onclick = () => {
      view.kind = view.kind === kind ? null : kind;
      for (const other of byId("kinds").children) other.ariaPressed = String(other === button && view.kind !== null);
      fillTable();
    };
    byId("kinds").append(button);
  }
}

function sortBy(key, heading) {
  Object.assign(view, { sign: view.key === key ? -view.sign : 1, key });
  for (const other of heading.parentNode.children) other.ariaSort = null;
  heading.ariaSort = view.sign > 0 ? "ascending" : "descending";
  fillTable();
}

function compare(a, b) {
  if (view.key === null) return Math.sign(b.suspect.length) - Math.sign(a.suspect.length);
  const [left, right] = [a[view.key], b[view.key]];
  if (typeof left === "number" && typeof right === "number") return view.sign * (left - right);
  return view.sign * cellText(a, view.key).localeCompare(cellText(b, view.key), "en", { numeric: true });
}

function fillTable() {
  const words = byId("search").value.toLowerCase().split(/\s+/);
  view.shown = rows.filter((row) => (!view.kind || row.suspect.includes(view.kind)) && words.every((word) => row.text.includes(word)));
  byId("episodes").tBodies[0].replaceChildren(...view.shown.sort(compare).map((row) => row.element));
}

function tick(chosen, isOn) {
  for (const row of chosen) isOn ? ticked.add(listed(row)) : ticked.delete(listed(row));
  for (const row of rows) row.box.checked = ticked.has(listed(row)); // The pieces of an episode are dropped together.
  byId("ticked").textContent = `${ticked.size} ticked`;
  byId("download").disabled = !ticked.size;
}

function listed({ entry: [id, source, steps] }) {
  // The apostrophe keeps a spreadsheet from taking a text for a formula. --exclude-ids takes it off again.
  const cell = (text) => `"${text.replace(/^(?='*[=+\-@])/, "'").replaceAll('"', '""')}"`;
  return [cell(id), cell(source), steps ?? ""].join(",");
}

function download() {
  const file = new Blob([["episode_id,source,num_steps", ...ticked, ...excluded.map((entry) => listed({ entry })), ""].join("\n")], { type: "text/csv" });
  make("a", { href: URL.createObjectURL(file), download: "exclude.csv" }).click();
}

async function copy() {
  getSelection().selectAllChildren(byId("command"));
  const isCopied = await navigator.clipboard?.writeText(byId("command").textContent).then(() => true, () => false);
  byId("ticked").textContent = `${ticked.size} ticked. The command is ${isCopied ? "copied" : "selected: copy it"}.`;
}

const latest = (steps, step) => Math.max(0, steps.findLastIndex((own) => own <= step));

function camera({ name, rows: steps, frames }) {
  const [image, caption] = [make("img", { alt: `A frame of ${name}` }), make("figcaption", {})];
  const moveTo = (step) => {
    const place = latest(steps, step);
    image.src = `data:image/jpeg;base64,${frames[place]}`;
    caption.textContent = `${name}, step ${steps[place]}`;
  };
  return { element: make("figure", {}, image, caption), moveTo };
}

function plot({ name, rows: steps, lines, names, width }, last, seek) {
  const finite = lines.flat().filter((value) => value !== null);
  const [low, high] = finite.length ? [Math.min(...finite), Math.max(...finite)] : [0, 0];
  const x = (step) => (100 * step) / Math.max(last, 1);
  const y = (value) => (high > low ? 96 - (92 * (value - low)) / (high - low) : 50);
  const svg = shape("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": `${name} by step` });
  lines.forEach((line, place) => {
    const points = line.map((value, n) => (value === null ? "" : `${(line[n - 1] ?? null) === null ? "M" : "L"}${x(steps[n])} ${y(value)}h0`));
    svg.append(shape("path", { d: points.join(""), class: `c${place % 8}` }));
  });
  const gaps = steps.filter((_, n) => lines.some((line) => line[n] === null));
  const cursor = shape("path", { class: "cursor" });
  svg.append(shape("path", { d: gaps.map((step) => `M${x(step)} 0v100`).join(""), class: "gap" }), cursor);
  svg.onpointerdown = svg.onpointermove = (event) => {
    const box = svg.getBoundingClientRect();
    if (event.buttons) seek(Math.round((last * (event.clientX - box.left)) / box.width));
  };
  const values = lines.map((_, place) => make("span", { className: `c${place % 8}` }));
  const moveTo = (step) => {
    cursor.setAttribute("d", `M${x(step)} 0v100`);
    const value = (line) => (step > steps.at(-1) || !line.length ? "none" : number(line[latest(steps, step)]));
    values.forEach((span, place) => (span.textContent = `${width > 1 ? `${names[place]}: ` : ""}${value(lines[place])}`));
  };
  const extent = `${number(low)} to ${number(high)}${width > lines.length ? `, the first ${lines.length} of ${width}` : ""}`;
  const heading = make("h4", {}, name, " ", make("span", { className: "quiet" }, extent));
  return { element: make("div", { className: "plot" }, heading, svg, make("div", { className: "legend" }, ...values)), moveTo };
}

function show(row, place) {
  view.stop();
  const episode = stored(`episode-${place}`);
  const last = row.steps - 1;
  const slider = make("input", { type: "range", min: 0, max: last, value: 0, ariaLabel: "Step", oninput: () => seek(+slider.value) });
  const [button, position] = [make("button", { id: "play" }, "Play"), make("output", { id: "step", ariaLive: "off" })];
  const [cameras, plots] = [episode.cameras.map(camera), episode.plots.map((own) => plot(own, last, seek))];
  let timer = null;

  function seek(step) {
    slider.value = step;
    position.textContent = `${slider.value} / ${last}`;
    for (const part of [...cameras, ...plots]) part.moveTo(+slider.value);
  }

  view.stop = () => {
    timer = clearInterval(timer);
    button.textContent = "Play";
  };
  button.onclick = () => {
    if (timer) return view.stop();
    const [first, started] = [+slider.value % Math.max(last, 1), performance.now()];
    const rate = fps ?? Math.max(10, last / 10);
    button.textContent = "Pause";
    timer = setInterval(() => {
      seek(first + Math.floor(((performance.now() - started) / 1000) * rate));
      if (+slider.value >= last) view.stop();
    }, 33);
  };

  const texts = Object.entries(episode.texts).flatMap(([name, text]) => [make("dt", {}, name), make("dd", {}, text || "(empty)")]);
  byId("episode").replaceChildren(
    make("h3", {}, row.name),
    make("p", { className: "suspect" }, suspicions(row)),
    make("dl", {}, ...texts),
    make("div", { className: "cameras" }, ...cameras.map((part) => part.element)),
    make("div", { className: "bar" }, button, slider, position),
    ...plots.map((part) => part.element),
    make("h4", {}, "Metadata"),
    make("pre", {}, episode.metadata),
    make("p", { className: "quiet" }, `Episode ${row.index}${episode.source && ` of ${episode.source}`}. Escape goes back to the table.`),
  );
  byId("episode").onkeydown = (event) => {
    if (event.key === "Escape") row.element.querySelector("button").focus();
  };
  for (const other of rows) other.element.ariaCurrent = other === row ? "true" : null;
  seek(0);
  button.focus();
}

buildTable();
fillTable();
tick([], false);
byId("search").oninput = fillTable;
byId("tick-shown").onclick = () => tick(view.shown, true);
byId("untick").onclick = () => tick(rows, false);
byId("download").onclick = download;
byId("copy").onclick = copy;
