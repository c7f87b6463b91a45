// What the plots of an episode and the scatter plot share.
import { rounded } from "page/dom.js";

// Each can be read on the light and on the dark background.
export const COLOURS = ["#3b82f6", "#e8890c", "#12a874", "#b25be8"];
export const ALARM = "#ef4444";
const GRID = { stroke: "#8a93a326", width: 1 };

/**
 * @param {Partial<import("uplot").Axis>} more
 * @returns {import("uplot").Axis}
 */
export function axis(more) {
  return {
    stroke: "#8590a2",
    font: "10px system-ui, sans-serif",
    grid: GRID,
    ticks: { show: false },
    gap: 3,
    values: (_, splits) => splits.map((value) => (value === null ? "" : rounded(value, 10))),
    ...more,
  };
}

/** The axis is as wide as its longest number, so that none is cut off. */
export const sideAxis = () =>
  axis({
    space: 22,
    size: (_, labels) => Math.max(38, 8 + 6 * Math.max(0, ...(labels ?? []).map((own) => own.length))),
  });
