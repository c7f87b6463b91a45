// Ticks, corrected tasks and notes. A server saves them to its file, and a report keeps them in the browser.
const STORAGE_KEY = `beam-envlog ${setup.name}`;
const baseCommand = byId("command").textContent;
const marks = { hasFile: !setup.isServed, saving: Promise.resolve(), inBrowser: {} };

// Reports of earlier releases kept their marks without the episode's key.
const keptMarks = (row) => marks.inBrowser[JSON.stringify(row.entry)] ?? marks.inBrowser[JSON.stringify(row.entry.slice(0, 3))];

function restoreMarks() {
  try {
    marks.inBrowser = JSON.parse(localStorage.getItem(STORAGE_KEY)) ?? {};
  } catch {
    showProblem("This browser keeps no ticks. Download the list before you leave the page.");
  }
  for (const row of rows) Object.assign(row, { ticked: false, newTask: "", note: "" }, keptMarks(row));
}

function keepInBrowser(chosen, values) {
  restoreMarks(); // Another tab may have changed them.
  for (const row of chosen) {
    const key = JSON.stringify(row.entry); // The pieces of an episode share it.
    marks.inBrowser[key] = { ...keptMarks(row), ...values };
  }
  try {
    localStorage.setItem(STORAGE_KEY, JSON.stringify(marks.inBrowser));
  } catch {
    showProblem("This browser keeps no ticks. Download the list before you leave the page.");
  }
  for (const row of rows) Object.assign(row, keptMarks(row));
}

async function saveOnServer(chosen, { ticked, newTask, note }) {
  const cells = { ticked: ticked === undefined ? undefined : ticked ? "yes" : "", task: newTask, note };
  const body = JSON.stringify({ places: chosen.map((row) => row.place), cells });
  try {
    await ask("marks", { method: "POST", body, keepalive: body.length < 30000 });
    marks.hasFile = (await update()).hasTicksFile;
    showProblem("");
  } catch (error) {
    showProblem(`That was not saved. ${error.message}`);
  }
}

// The page shows only what has been saved. `values` may be a function, which is called once earlier marks are saved.
function mark(chosen, values) {
  marks.saving = marks.saving.then(async () => {
    await (setup.isServed ? saveOnServer : keepInBrowser)(chosen, typeof values === "function" ? values() : values);
    showMarks();
  });
}

const shellWord = (text) => (/^[\w@%+=:,./-]+$/.test(text) ? text : `'${text.replaceAll("'", `'"'"'`)}'`);

function showMarks() {
  const [ticked, labelled] = [rows.filter((row) => row.ticked).length, rows.filter((row) => row.newTask || row.note).length];
  byId("ticked").textContent = `${grouped(ticked)} ticked${labelled ? `, ${grouped(labelled)} with a task or a note` : ""}`;
  byId("download").disabled = !ticked && !labelled;
  const label = labelled ? ` --label ${shellWord(setup.ticksFile)}` : "";
  byId("command").textContent = baseCommand.includes(label) ? baseCommand : baseCommand + label;
  byId("command").hidden = byId("copy").hidden = !marks.hasFile;
  drawTable();
  current?.showMarks();
}

function download() {
  // The apostrophe keeps a spreadsheet from taking a text for a formula. The flags that read the list take it off again.
  const cell = (value) => (typeof value === "string" ? `"${value.replace(new RegExp(`^${setup.formulaStart}`), "'").replaceAll('"', '""')}"` : (value ?? ""));
  const line = (entry, { ticked, newTask = "", note = "" }) => [...entry, ticked ? "yes" : "no", newTask, note].map(cell).join(",");
  const marked = rows.filter((row) => row.ticked || row.newTask || row.note).map((row) => line(row.entry, row));
  const lines = new Set([...marked, ...setup.excluded.map((entry) => line(entry, { ticked: true }))]);
  const file = new Blob([["episode_id,source,num_steps,key,ticked,task,note", ...lines, ""].join("\n")], { type: "text/csv" });
  make("a", { href: URL.createObjectURL(file), download: setup.ticksFile }).click();
}

async function copyCommand() {
  getSelection().selectAllChildren(byId("command"));
  const isCopied = await navigator.clipboard?.writeText(byId("command").textContent).then(() => true, () => false);
  byId("ticked").textContent = `The command is ${isCopied ? "copied" : "selected: copy it"}.`;
}
