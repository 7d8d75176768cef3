// Calls the server's API, once or by polling.

import { say } from "./dom.js";

const token = new URLSearchParams(location.search).get("token");
const problems = new Map();

export async function ask(name, query = {}, method = "GET") {
  const headers = { Authorization: `Bearer ${token}` };
  const response = await fetch(`api/${name}?${new URLSearchParams(query)}`, { method, headers }).catch(() => {
    throw new Error("The dashboard does not answer, so this page is out of date. Start it with `pilot dashboard`.");
  });
  if (response.ok) return response.json();
  const isJson = response.headers.get("Content-Type") === "application/json";
  throw new Error(isJson ? (await response.json()).error : await response.text());
}

// Polls the route `name` with the parameters from `query()`, if it gives any, and passes each answer to `show`.
// Returns a function that polls at once.
// While `version()` stays the same and is not null, the answer cannot have changed and is not asked for again.
export function follow(name, seconds, query, show, version = () => null) {
  let timer, shown;
  let round = 0;

  async function refresh(forced) {
    clearTimeout(timer);
    const [own, began, asked, current] = [++round, performance.now(), query(), version()];
    if (!asked) {
      problems.delete(name);
    } else if (forced || (!document.hidden && (current === null || current !== shown))) {
      const [answer, error] = await ask(name, asked).then((found) => [found], (failure) => [null, failure]);
      if (own !== round) return;
      shown = error ? undefined : current;
      if (error) problems.set(name, error.message);
      else problems.delete(name);
      if (!error) queueMicrotask(() => show(answer));
    }
    say("problem", [...problems.values()][0]);
    // A slow route is polled less often, so that the dashboard does not slow the Session down.
    timer = setTimeout(refresh, Math.max(1000 * seconds, Math.min(30000, 10 * (performance.now() - began))));
  }

  return () => refresh(true);
}
