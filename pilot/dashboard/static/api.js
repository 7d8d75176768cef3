// Calls the server's API, once or by polling, and says when the page is out of date.

import { byId, code, fill } from "./dom.js";

const token = new URLSearchParams(location.search).get("token");
const LATE_MS = 4000;
const TIMEOUT_MS = 120000;
const problems = new Map();

// The server cannot be reached, or it is a new one with another token.
class Lost extends Error {}

export async function ask(name, query = {}, method = "GET") {
  const options = { method, headers: { Authorization: `Bearer ${token}` }, signal: AbortSignal.timeout(TIMEOUT_MS) };
  const response = await fetch(`api/${name}?${new URLSearchParams(query)}`, options).catch(() => {
    throw new Lost("The dashboard does not answer, so this page is out of date.");
  });
  if (response.ok) return response.json();
  if (response.status === 403) throw new Lost("This page's token is not valid. The dashboard has a new one at each start.");
  const isJson = response.headers.get("Content-Type") === "application/json";
  throw new Error(isJson ? (await response.json()).error : await response.text());
}

export function showProblems() {
  const all = [...problems.values()];
  const lost = all.find((problem) => problem instanceof Lost);
  const [box, home] = [byId("problem"), document.querySelector("dialog[open] .sheet") ?? byId("main")];
  if (box.parentElement !== home) home.prepend(box); // An open dialog would cover it anywhere else.
  box.hidden = !all.length;
  byId("way-back").hidden = !lost;
  fill("problem-text", (lost ?? all[0])?.message);
  document.body.classList.toggle("stale", Boolean(lost) || problems.has("session"));
}

// Polls the route `name` with the parameters from `query()`, if it gives any, and passes each answer to `show`.
// Returns a function that polls at once.
// While `version()` stays the same and is not null, the answer cannot have changed and is not asked for again.
// A `vital` route is quick, so a late answer means that the server or the store hangs.
export function follow(name, seconds, query, show, { version = () => null, vital = false } = {}) {
  let timer, shown;
  let round = 0;

  function report(problem) {
    if (problem) problems.set(name, problem);
    else problems.delete(name);
    showProblems();
  }

  async function refresh(forced) {
    clearTimeout(timer);
    const [own, began, asked, current] = [++round, performance.now(), query(), version()];
    if (!asked) {
      report(null);
    } else if (forced || (!document.hidden && (current === null || current !== shown || problems.has(name)))) {
      const late = vital && setTimeout(report, LATE_MS, new Lost("The dashboard is slow to answer, so this page is out of date."));
      const [answer, error] = await ask(name, asked).then((found) => [found], (failure) => [null, failure]);
      clearTimeout(late);
      if (own !== round) return;
      shown = error ? undefined : current;
      report(error);
      if (!error) queueMicrotask(() => show(answer));
    }
    // A slow route is polled less often, so that the dashboard does not slow the Session down.
    const rest = Math.min(vital ? 3000 : 30000, 10 * (performance.now() - began));
    timer = setTimeout(refresh, Math.max(1000 * seconds, rest));
  }

  document.addEventListener("visibilitychange", () => document.hidden || refresh(false));
  return () => refresh(true);
}

fill("restart", "If it has stopped, start ", code("pilot dashboard"), " again. Paste its address here to return to this view.");
byId("way-back").onsubmit = (event) => {
  event.preventDefault();
  const [found] = byId("new-address").value.match(/http:\/\/(127\.0\.0\.1|localhost):\d+\/\?token=[\w-]+/) ?? [];
  if (found) location.assign(found + location.hash);
  else fill("restart", "That is not a dashboard's address. It looks like ", code("http://127.0.0.1:8765/?token=…"));
};
