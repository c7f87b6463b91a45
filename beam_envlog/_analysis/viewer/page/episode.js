// The chosen episode: what speaks against it, its marks, and its player.
let [chosenRow, current] = [null, null];

function openNeighbour(by) {
  const row = table.shown[chosenRow && table.shown.includes(chosenRow) ? table.shown.indexOf(chosenRow) + by : 0];
  if (row) openEpisode(row);
}

function goToEvidence({ field, dimension, step, repeats }, player) {
  if (repeats) {
    const original = rows.find((row) => row.name === repeats);
    return original ? openEpisode(original) : showProblem(`${repeats} is not in this file. To see it, run: ${setup.viewCommand}`);
  }
  player.setPlaying(false);
  if (step !== undefined) player.seek(step);
  const isMeant = (line) => `${line.field.name}/`.startsWith(`${field}/`) && (dimension ?? line.dimension) === line.dimension;
  const part = player.cameras.find((camera) => camera.name === field) ?? player.plots.find((plot) => plot.lines.some(isMeant));
  document.querySelector(".pointed")?.classList.remove("pointed");
  part?.element.classList.add("pointed");
  part?.element.scrollIntoView({ block: "nearest" });
}

function whatIsLeftOut(episode) {
  const thinned = episode.cameras.filter((camera) => camera.steps?.length < camera.count);
  const notes = thinned.slice(0, 1).map(({ steps, count }) => `This file holds only ${grouped(steps.length)} of the ${counted(count, "frame")} of a camera, and makes them smaller.`);
  if (episode.fields.some((field) => field.isThinned)) notes.push("The plots hold only the lowest and the highest value of each stretch of steps.");
  const command = notes.length && !setup.isServed ? [" To see every step, run: ", make("code", {}, setup.viewCommand)] : [];
  for (const { name, lines, width } of episode.fields) if (lines < width) notes.push(`Of ${name}, the first ${lines} of ${grouped(width)} numbers are drawn.`);
  if (episode.notShown.length) notes.push(`Not shown: ${episode.notShown.join(", ")}.`);
  return make("p", { className: "notice", hidden: !notes.length }, notes.join(" "), ...command);
}

function markInput(row, key, label, placeholder) {
  const input = make("input", { type: "text", autocomplete: "off", maxLength: 2000, placeholder, value: row[key] ?? "" });
  let timer;
  const save = () => {
    timer = clearTimeout(timer);
    if (input.value.trim() !== (row[key] ?? "")) mark([row], { [key]: input.value.trim() });
  };
  input.oninput = () => {
    clearTimeout(timer);
    timer = setTimeout(save, 400);
  };
  input.onchange = save;
  input.addEventListener("keydown", (event) => event.key === "Enter" && setTimeout(() => byId("play").focus()));
  const show = () => timer || document.activeElement === input || (input.value = row[key] ?? "");
  return { element: make("label", { className: "grows" }, label, input), show };
}

function episodeView(row, episode) {
  const player = new Player(row, episode);
  const box = make("input", { type: "checkbox", autocomplete: "off", onchange: () => mark([row], { ticked: box.checked }) });
  const inputs = [markInput(row, "newTask", "Corrected task", row.task ?? ""), markInput(row, "note", "Note", "")];
  const evidence = make("ul", { className: "evidence suspect" });
  const scores = make("div", { className: "bar scores" });
  const neighbour = (label, by) => make("button", { onclick: () => openNeighbour(by) }, label);
  const texts = Object.entries(episode.texts).flatMap(([name, text]) => [make("dt", {}, name), make("dd", {}, text || "(empty)")]);
  const origin = `Episode ${row.index}${row.source ? ` of ${row.source}` : ""}.${episode.hasFiller ? " Its last step has only the closing observation." : ""}`;
  const elements = [
    make("div", { className: "bar" }, make("h3", {}, row.name), neighbour("Previous", -1), neighbour("Next", 1), make("label", {}, box, " Tick to exclude")),
    evidence,
    scores,
    make("dl", {}, ...texts),
    make("div", { className: "bar" }, ...inputs.map((input) => input.element)),
    whatIsLeftOut(episode),
    make("div", { className: "stage" }, make("div", { className: "cameras" }, ...player.cameras.map((camera) => camera.element)), player.controls),
    make("div", { className: "plots" }, ...player.plots.map((plot) => plot.element)),
    ...(episode.metadata ? [make("h4", {}, "Metadata"), make("pre", {}, episode.metadata)] : []),
    make("p", { className: "quiet" }, origin),
  ];
  let shownEvidence = null;
  const showMarks = () => {
    box.checked = Boolean(row.ticked);
    for (const input of inputs) input.show();
    const scored = Object.keys(setup.scores).filter((key) => cellText(row, key));
    const scoreButton = (key) => make("button", { title: `${setup.scores[key]} Click to sort by it.`, onclick: () => sortByScore(key) }, `${scoreName(key)} ${cellText(row, key)}`);
    if (scores.children.length !== scored.length) scores.replaceChildren(...scored.map(scoreButton));
    if (shownEvidence === row.evidence) return;
    const item = (own) => make("li", {}, make("button", { onclick: () => goToEvidence(own, player) }, `${setup.kinds[own.kind]}: ${own.text}`));
    evidence.replaceChildren(...(shownEvidence = row.evidence).map(item));
  };
  return { row, player, elements, showMarks };
}

async function openEpisode(row) {
  // The old episode goes at once, so that no key or click meant for the new one reaches it.
  document.activeElement.blur();
  current?.player.close();
  [chosenRow, current] = [row, null];
  byId("episode").style.minHeight = `${byId("episode").offsetHeight}px`;
  byId("episode").replaceChildren(make("p", { className: "quiet" }, `Reading ${row.name}…`));
  scrollToRow(row);
  try {
    const episode = await backend.details(row);
    if (chosenRow !== row || current) return;
    current = episodeView(row, episode);
  } catch (error) {
    if (chosenRow === row) byId("episode").replaceChildren(make("h3", {}, row.name), make("p", { className: "suspect" }, error.message));
    return;
  }
  byId("episode").replaceChildren(...current.elements);
  byId("episode").style.minHeight = "";
  current.showMarks();
  current.player.button.focus({ preventScroll: true });
  const top = byId("episode").getBoundingClientRect().top;
  if (top < 0 || top > innerHeight / 2) byId("episode").scrollIntoView();
}
