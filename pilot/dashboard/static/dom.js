// Building blocks of the page. Strings only ever become text nodes, so users' text cannot turn into markup.

export const byId = (id) => document.getElementById(id);

const present = (children) => children.flat(Infinity).filter((child) => child || child === 0);

export function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...present(children));
  return node;
}

export const span = (className, ...children) => element("span", { className }, children);

// Replaces an element's children only if they differ, so that focus, selection and scrolling survive a refresh.
export function fill(id, ...children) {
  const target = byId(id);
  const fresh = element("div", {}, children);
  if (fresh.innerHTML !== target.innerHTML) target.replaceChildren(...fresh.childNodes);
}

export function say(id, text) {
  fill(id, text);
  byId(id).hidden = !text;
}

export function table(heads, rows, empty) {
  if (!rows.length) return element("p", { className: "empty" }, empty);
  const line = (tag) => (cells) => element("tr", {}, cells.map((cell) => element(tag, {}, cell)));
  return element("table", {}, element("thead", {}, line("th")(heads)), element("tbody", {}, rows.map(line("td"))));
}

export const GROUPS = {
  waiting: ["Scheduling", "Unscheduled", "PendingInputStaging", "StagingInput", "PendingExecution", "Allocating"],
  running: ["Executing", "PendingOutputStaging", "StagingOutput"],
  done: ["Done"],
  failed: ["Failed"],
  canceled: ["Canceled"],
};

export const isFinal = (state) => ["Done", "Failed", "Canceled"].includes(state);

export const groupOf = (state) =>
  state === "Active" ? "running" : (Object.keys(GROUPS).find((group) => GROUPS[group].includes(state)) ?? "waiting");

export const badge = (state) => span(`badge ${groupOf(state)}`, state);

export const clipped = (text, className = "") =>
  text && element("span", { className: `clip ${className}`, title: text }, text);

export const place = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

export const address = (session, unit) => `#${new URLSearchParams(unit ? { session, unit } : { session })}`;

export const unitLink = (unit) =>
  element("a", { href: address(place().session, unit.uid), className: "clip", title: unit.uid }, unit.name || unit.uid);

export const capital = (word) => word[0].toUpperCase() + word.slice(1);

export const number = (value) =>
  value.toLocaleString("en", Math.abs(value) < 100 ? { maximumSignificantDigits: 3 } : { maximumFractionDigits: 0 });

export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

export function duration(seconds) {
  if (seconds === null) return "";
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 60) return `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  const [large, small, size, name] =
    seconds < 3600 ? [60, "min", 1, "s"] : seconds < 86400 ? [3600, "h", 60, "min"] : [86400, "d", 3600, "h"];
  return `${Math.floor(seconds / large)} ${small} ${Math.floor((seconds % large) / size)} ${name}`;
}

export function bytes(size) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, size)) / 10));
  return `${number(size / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export function clock(seconds) {
  if (seconds === null) return "";
  const date = new Date(seconds * 1000);
  const today = date.toDateString() === new Date().toDateString();
  return (today ? "" : `${date.toLocaleDateString("en", { month: "short", day: "numeric" })}, `) +
    date.toLocaleTimeString("en-GB");
}
