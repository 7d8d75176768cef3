// The buttons that change a Session.

import { ask } from "./api.js";
import { byId, counted, duration, element, say } from "./dom.js";
import { view } from "./view.js";

let [busy, fading] = [false, null];

// A button that does not apply stays in its place, so that no other slides under the pointer. It also keeps the focus.
export const actionButton = (label, route, query, { enabled = true, ...more } = {}) =>
  element("button", { ...more, name: route, value: JSON.stringify(query), ariaDisabled: String(!enabled) }, label);

// The pilot that a retry would start, in words.
export function nextPilot({ next_pilot: fields }) {
  const { resource = "localhost", nodes, cores, gpus, queue, runtime } = fields;
  const size = Object.entries({ node: nodes, core: cores, GPU: gpus?.length ?? gpus }).filter(([, count]) => count);
  return [resource, ...size.map(([noun, count]) => counted(count, noun)), queue && `queue ${queue}`,
    runtime && `for ${duration(60 * runtime)}`].filter(Boolean).join(", ");
}

export const retryNote = (session) => `No pilot is running, so a retry starts one: ${nextPilot(session)}.`;

// Calls `refresh` after each action.
export function handleActions(refresh) {
  document.addEventListener("click", async ({ target, detail }) => {
    const button = target.closest("button[name]");
    const isSecondClick = detail > 1;
    if (!button || busy || isSecondClick || button.ariaDisabled === "true") return;
    const notice = button.closest("dialog") ? "refusal" : "outcome";
    const tell = (text, tone) => {
      say(notice, text);
      byId(notice).className = `notice ${tone}`;
    };
    busy = document.body.classList.toggle("busy", true);
    tell("", "");
    clearTimeout(fading);
    try {
      const done = await ask(button.name, { session: view().session, ...JSON.parse(button.value) }, "POST");
      if (done) tell([done.units && `Queued ${counted(done.units, "unit")}.`, done.pilot && `Started ${done.pilot}.`].filter(Boolean).join(" "), "good");
      fading = setTimeout(tell, 15000, "", "");
    } catch (error) {
      tell(error.message, "bad");
    }
    await refresh();
    busy = document.body.classList.toggle("busy", false);
  });
}
