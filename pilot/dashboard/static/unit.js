// One unit's view, with cancel and retry.

import { ask, follow } from "./api.js";
import {
  address, badge, byId, bytes, clipped, clock, counted, duration, element, fill, isFinal, place, say, span, table,
} from "./dom.js";

const dialog = byId("unit");
const buttons = [byId("cancel"), byId("retry")];
const heading = (text) => element("h2", {}, text);

function show(unit) {
  fill("unit-title", unit.name || unit.uid);
  byId("cancel").hidden = isFinal(unit.state);
  byId("retry").hidden = !isFinal(unit.state) || unit.state === "Done";
  const facts = {
    State: [badge(unit.state), unit.cached && span("muted", " from the cache")],
    Runs: unit.command === null ? "a Python function" : element("code", {}, unit.command),
    Arguments: unit.arguments,
    "Exit code": unit.exit_code,
    Needs: [counted(unit.cores, "core"), unit.gpus > 0 && `, ${counted(unit.gpus, "GPU")}`],
    Used: unit.peak_memory ? `${duration(unit.cpu_time)} of CPU, ${bytes(unit.peak_memory)} of memory` : null,
    Uid: unit.uid,
    Sandbox: unit.sandbox,
    Metadata: unit.metadata && element("code", {}, unit.metadata),
  };
  const known = Object.entries(facts).filter(([, value]) => value !== null);
  fill("unit-facts",
    unit.reason && element("p", { className: `notice ${unit.state === "Failed" ? "bad" : ""}` }, unit.reason),
    element("dl", {}, known.map(([name, value]) => [element("dt", {}, name), element("dd", {}, value)])));
  showOutput(unit);
  const tries = unit.tries.map((each) => [
    clock(each.start_time),
    each.stop_time === null ? "" : duration(each.stop_time - each.start_time),
    clipped(each.places.map(({ node }) => node).join(", ")),
    [badge(each.state), " ", clipped(each.reason)],
  ]);
  const steps = unit.history.map(({ state, time }, index) =>
    [clock(time), badge(state), index + 1 < unit.history.length && duration(unit.history[index + 1].time - time)]);
  fill("unit-past", heading("Tries"), table(["Started", "Took", "On", "Outcome"], tries, "It has not started."),
    heading("History"), table(["Time", "State", "Lasted"], steps, ""));
}

// Keeps the output scrolled to its end, unless the reader has scrolled up.
function showOutput(unit) {
  const boxes = () => [...byId("unit-output").querySelectorAll("pre")];
  const held = boxes().map((box) => (box.scrollTop + box.clientHeight < box.scrollHeight - 4 ? box.scrollTop : null));
  const streams = ["stdout", "stderr"].filter((name) => unit[name]);
  fill("unit-output", streams.map((name) => [heading(name), element("pre", { className: name }, unit[name])]),
    !streams.length && unit.tries.length > 0 && [heading("Output"), element("p", { className: "empty" },
      isFinal(unit.state) ? "It printed nothing." : "Nothing that can be read from here yet.")]);
  boxes().forEach((box, index) => (box.scrollTop = held[index] ?? box.scrollHeight));
}

const refresh = follow("unit", 1.5, () => place().unit && place(), (unit) => {
  if (!dialog.open) dialog.showModal();
  show(unit);
});

export function openUnit() {
  say("refusal", "");
  if (!place().unit) dialog.close();
  refresh();
}

for (const button of buttons) {
  button.onclick = async () => {
    say("refusal", "");
    button.disabled = true;
    await ask(button.id, place(), "POST").catch((error) => say("refusal", error.message));
    await refresh();
    button.disabled = false;
  };
}

// This is called directly, because the dialog's close event comes later and could undo a click on another unit.
function leave() {
  dialog.close();
  location.hash = address(place().session);
}
byId("close").onclick = dialog.oncancel = leave;
dialog.onclick = (event) => event.target === dialog && leave();
