// Building blocks of the page. Strings only ever become text nodes, so users' text cannot turn into markup.

export const byId = (id) => document.getElementById(id);

const present = (children) => children.flat(Infinity).filter((child) => child || child === 0);

export function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...present(children));
  return node;
}

export const span = (className, ...children) => element("span", { className }, children);

export const code = (text) => element("code", {}, text);

// Makes an element's children look like these. Nodes are changed in place, so that focus, selection and scrolling
// survive a refresh. An element with a `key` is matched with the one that had that key.
export function fill(id, ...children) {
  updateChildren(byId(id), element("div", {}, children));
}

function updateChildren(target, fresh) {
  const identity = (node) => `${node.nodeName} ${node.key ?? ""}`;
  const spare = new Map();
  for (const node of [...target.childNodes].reverse()) {
    if (!spare.has(identity(node))) spare.set(identity(node), []);
    spare.get(identity(node)).push(node);
  }
  const wanted = [...fresh.childNodes].map((node) => updated(spare.get(identity(node))?.pop(), node));
  [...spare.values()].flat().forEach((node) => node.remove());
  let next = target.firstChild;
  for (const node of wanted) {
    if (node === next) next = next.nextSibling;
    else target.insertBefore(node, next);
  }
}

function updated(old, fresh) {
  if (!old) return fresh;
  if (old instanceof Text) {
    let same = 0;
    while (same < old.length && old.data[same] === fresh.data[same]) same++;
    if (old.data !== fresh.data) old.replaceData(same, old.length, fresh.data.slice(same));
    return old;
  }
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) === value) continue;
    if (name === "style") old.style.cssText = value; // The content security policy forbids setting the attribute.
    else old.setAttribute(name, value);
  }
  updateChildren(old, fresh);
  return old;
}

export function say(id, text) {
  fill(id, text);
  byId(id).hidden = !text;
}

// Each cell carries its heading, which a narrow page shows in place of the table's head.
export function table(heads, rows, empty, keys = []) {
  if (!rows.length) return element("p", { className: "empty" }, empty);
  const cell = (content, index) => {
    const node = element("td", {}, content);
    node.dataset.label = heads[index];
    return node;
  };
  return element("table", {},
    element("thead", {}, element("tr", {}, heads.map((head) => element("th", {}, head)))),
    element("tbody", {}, rows.map((cells, index) => element("tr", { key: keys[index] }, cells.map(cell)))));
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

export const capital = (word) => word[0].toUpperCase() + word.slice(1);

export const number = (value) =>
  value.toLocaleString("en", Math.abs(value) < 100 ? { maximumSignificantDigits: Math.abs(value) < 1 ? 2 : 3 } : { maximumFractionDigits: 0 });

export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

export function duration(seconds) {
  if (seconds === null) return "";
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 60) return `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  const [large, small, size, name] =
    seconds < 3600 ? [60, "min", 1, "s"] : seconds < 86400 ? [3600, "h", 60, "min"] : [86400, "d", 3600, "h"];
  const rest = Math.floor((seconds % large) / size);
  return `${Math.floor(seconds / large)} ${small}${rest ? ` ${rest} ${name}` : ""}`;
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
