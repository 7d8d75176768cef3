// The address holds the whole view, so that a reload, a link and the Back button all keep it.

import { clipped, element } from "./dom.js";

export const view = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

// Empty values are left out.
export const address = (fields) => `#${new URLSearchParams(Object.entries(fields).filter(([, value]) => value))}`;

export function change(fields, { replace = false } = {}) {
  location[replace ? "replace" : "assign"](address({ ...view(), ...fields }));
}

// A unit of a standing queue is known by its number, since its name is often just "python".
const titleOf = (uid, name) => (name && /^\d+$/.test(uid) ? `${uid} (${name})` : name || uid);

// A link that opens a "unit" or a "pilot" over the present view.
export const linkTo = (kind, { uid, name }) =>
  element("a", { href: address({ ...view(), unit: "", pilot: "", [kind]: uid }), title: uid }, clipped(titleOf(uid, name)));
