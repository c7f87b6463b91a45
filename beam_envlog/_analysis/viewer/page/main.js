// Starts the page, and gives it its keys.
function backToTable() {
  if (chosenRow) scrollToRow(chosenRow);
  (table.drawn.get(chosenRow)?.querySelector("button") ?? byId("search")).focus();
}

const KEYS = {
  j: () => openNeighbour(1),
  k: () => openNeighbour(-1),
  x(row = chosenRow) {
    if (row) mark([row], () => ({ ticked: !row.ticked }));
  },
  " ": () => current?.player.setPlaying(!current.player.isPlaying),
  arrowleft: () => current?.player.stepBy(-1),
  arrowright: () => current?.player.stepBy(1),
  escape: backToTable,
};

function onKey(event) {
  const key = event.key.toLowerCase();
  const isTyping = event.target.matches("input[type=text], input[type=search]") && key !== "escape";
  const pressesControl = key === " " && event.target.matches("button, input[type=checkbox]");
  if (!Object.hasOwn(KEYS, key) || isTyping || pressesControl || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  KEYS[key]();
}

async function followServer() {
  for (let pause = 50; ; pause = Math.min(1000, 2 * pause)) {
    const status = await update();
    [table.isComplete, marks.hasFile, problems.ofServer] = [status.isDone, status.hasTicksFile, status.problems];
    byId("headline").textContent = status.headline ?? counted(rows.length, "episode");
    byId("progress").textContent = status.isDone ? "" : `Looking for suspects: ${grouped(status.looked)} of ${grouped(status.total)} done.`;
    showKinds(status.counts);
    showProblem();
    if (status.hasChanges || status.isDone || !rows.length) fillTable();
    showMarks();
    if (status.isDone) {
      byId("remarks").textContent = status.remarks;
      byId("statistics").innerHTML = status.statistics; // The server has escaped all text in it.
      return;
    }
    await sleep(pause);
  }
}

function startReport() {
  const report = stored("rows");
  rows.push(...report.rows.map((row, place) => ({ ...row, place })));
  showKinds(report.counts);
  const restore = () => {
    restoreMarks();
    fillTable();
    showMarks();
  };
  restore();
  for (const event of ["pageshow", "storage"]) addEventListener(event, restore);
}

byId("download").hidden = setup.isServed;
byId("search").oninput = () => {
  byId("list").scrollTop = 0;
  fillTable();
};
byId("search").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || !table.shown.length) return;
  event.preventDefault(); // Otherwise it would press the button that gets the focus.
  openEpisode(table.shown[0]);
});
byId("list").onscroll = drawTable;
byId("tick-shown").onclick = () => mark(table.shown, { ticked: true });
byId("untick").onclick = () => mark(rows.filter((row) => row.ticked), { ticked: false });
byId("download").onclick = download;
byId("copy").onclick = copyCommand;
addEventListener("keydown", onKey);
if (setup.isServed) followServer().catch((error) => showProblem(error.message));
else startReport();
