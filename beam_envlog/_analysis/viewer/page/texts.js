// What each field of text says at the step that is shown, above a strip of where it changes.
import { counted, grouped, make, placeAtOrBefore, setText } from "page/dom.js";

const MOST_DRAWN_RUNS = 400;

/** @param {Texts} field @param {number} count @param {(step: number) => void} seek */
function makeText({ name, texts, runs, end }, count, seek) {
  const starts = runs.map(([start]) => start);
  const value = make("span", {});
  const stretches = runs.length > 1 && runs.length <= MOST_DRAWN_RUNS ? runs : [];
  const strip = stretches.map(([start, number], place) => {
    const title = `From step ${start}: ${texts[number] || "(empty)"}`;
    const part = make("button", {
      type: "button",
      tabIndex: -1,
      title,
      className: `c${number % 4}`,
      onclick: () => seek(start),
    });
    part.style.width = `${(100 * ((starts[place + 1] ?? end ?? count) - start)) / count}%`;
    return part;
  });
  const changes = runs.length > 1 ? `, ${counted(runs.length - 1, "change")}` : "";
  const label = make(
    "dt",
    {},
    name + changes + (end === null ? "" : ` up to step ${grouped(end)}. The rest is left out.`),
  );
  const element = make("div", {}, label, make("dd", {}, value, make("div", { className: "strip" }, ...strip)));

  /** @param {number} step */
  function show(step) {
    const place = end !== null && step >= end ? -1 : placeAtOrBefore(starts, step);
    setText(value, place < 0 ? "(left out)" : texts[runs[place][1]] || "(empty)");
    for (const [own, part] of strip.entries()) part.ariaCurrent = own === place ? "true" : null;
  }
  return { element, show };
}

/** @param {Texts[]} fields @param {number} count @param {(step: number) => void} seek */
export function makeTexts(fields, count, seek) {
  const each = fields.map((field) => makeText(field, count, seek));
  return { element: make("dl", { className: "texts", hidden: !each.length }, ...each.map((own) => own.element)), each };
}
