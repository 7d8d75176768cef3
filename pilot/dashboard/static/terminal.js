// Replays a program's output as a terminal would: colours, carriage returns, and the cursor moves of progress bars.

import { element } from "./dom.js";

const TOKENS = /\x1b\[([0-?]*)[ -/]*([@-~])|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)?|\x1b(?:\[[0-?]*$|[ -/]*[0-~])?|[^]/gu;
const MOST_COLUMNS = 1000; // A cursor move cannot ask for more padding than this.
const FLAGS = { 1: "bold", 2: "dim", 3: "italic", 4: "underline" };

function indexed(index) {
  if (index < 16) return `var(--ansi-${index % 8})`;
  if (index >= 232) return `rgb(${Array(3).fill(8 + 10 * (index - 232))})`;
  return `rgb(${[36, 6, 1].map((place) => Math.floor((index - 16) / place) % 6).map((level) => level && 55 + 40 * level)})`;
}

function restyled(before, codes) {
  let style = { ...before };
  while (codes.length) {
    const code = codes.shift();
    const layer = [3, 9].includes(Math.floor(code / 10)) ? "color" : "background";
    if (code === 0) style = {};
    else if (FLAGS[code]) style[FLAGS[code]] = true;
    else if (code === 22) style.bold = style.dim = false;
    else if (code === 23 || code === 24) style[FLAGS[code - 20]] = false;
    else if (code === 38 || code === 48) style[layer] = codes.shift() === 5 ? indexed(codes.shift()) : `rgb(${codes.splice(0, 3)})`;
    else if (code === 39 || code === 49) style[layer] = "";
    else if ([3, 4, 9, 10].includes(Math.floor(code / 10))) style[layer] = indexed(code % 10);
  }
  return style;
}

// Each line is an array of [character, style].
function screen(text) {
  const lines = [[]];
  let [row, column, style] = [0, 0, {}];
  for (const [token, parameters, command] of text.matchAll(TOKENS)) {
    const line = lines[row];
    if (command) {
      const codes = parameters.split(/[;:]/).map((each) => Number(each) || 0);
      const count = Math.min(codes[0] || 1, MOST_COLUMNS);
      if (command === "m") style = restyled(style, codes);
      if ("AF".includes(command)) row = Math.max(0, row - count);
      if ("BE".includes(command)) row = Math.min(lines.length - 1, row + count);
      column = { C: Math.min(column + count, Math.max(column, MOST_COLUMNS)), D: Math.max(0, column - count), G: count - 1, E: 0, F: 0 }[command] ?? column;
      if (command === "K" && codes[0] === 1) line.fill([" ", {}], 0, column + 1);
      else if ("KJ".includes(command)) line.splice(codes[0] ? 0 : column);
      if (command === "J" && !codes[0]) lines.length = row + 1;
    } else if (token === "\n") {
      [row, column] = [row + 1, 0];
      lines[row] ??= [];
    } else if (token === "\r" || token === "\b") {
      column = token === "\r" ? 0 : Math.max(0, column - 1);
    } else if (token >= " " || token === "\t") {
      while (line.length < column) line.push([" ", {}]);
      line[column++] = [token, style];
    }
  }
  return lines;
}

export const plainText = (text) => text && screen(text).map((line) => line.map(([each]) => each).join("")).join("\n");

// The output as text nodes and coloured spans.
export function terminal(text) {
  const runs = [];
  const plain = {};
  for (const [index, line] of screen(text).entries()) {
    for (const [character, style] of index ? [["\n", line[0]?.[1] ?? plain], ...line] : line) {
      if (runs.at(-1)?.style === style) runs.at(-1).text += character;
      else runs.push({ text: character, style });
    }
  }
  return runs.map(({ text: run, style }) => {
    const node = element("span", { className: Object.values(FLAGS).filter((flag) => style[flag]).join(" ") }, run);
    node.style.color = style.color ?? "";
    node.style.background = style.background ? `color-mix(in srgb, ${style.background} 30%, transparent)` : "";
    return node;
  });
}
