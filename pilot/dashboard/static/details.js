// The panel that shows one unit or one pilot.

import { actionButton, retryNote } from "./actions.js";
import { follow, showProblems } from "./api.js";
import {
  badge, byId, bytes, clipped, clock, code, counted, duration, element, fill, isFinal, number, say, span, table,
} from "./dom.js";
import { plainText, terminal } from "./terminal.js";
import { change, linkTo, view } from "./view.js";

const dialog = byId("unit");
const heading = (text) => element("h2", {}, text);
let [opened, session] = [null, null];

function showFacts({ uid, name, state, reason }, facts) {
  if (!dialog.open) dialog.showModal();
  showProblems();
  fill("unit-title", name || uid);
  const known = Object.entries(facts).filter(([, value]) => value !== null);
  fill("unit-facts",
    reason && element("p", { className: `notice ${state === "Failed" ? "bad" : ""}` }, plainText(reason)),
    element("dl", {}, known.map(([term, value]) =>
      [element("dt", { key: term }, term), element("dd", { key: `${term}:` }, value)])));
}

const historyOf = ({ history }) => [heading("History"), table(["Time", "State", "Lasted"], history.map(({ state, time }, at) =>
  [clock(time), badge(state), at + 1 < history.length && duration(history[at + 1].time - time)]), "")];

function showUnit(unit) {
  const ended = isFinal(unit.state);
  const canRetry = ended && unit.state !== "Done";
  const measured = ended && unit.cpu_time !== null && !unit.cached && unit.duration > 0;
  fill("unit-actions",
    actionButton("Cancel unit", "cancel", { unit: unit.uid }, { id: "cancel", className: "danger", enabled: !ended }),
    actionButton("Retry unit", "retry", { unit: unit.uid }, { id: "retry", className: "primary", enabled: canRetry }));
  say("unit-note", canRetry && session?.without_pilot.includes(unit.manager_id) && retryNote(session));
  showFacts(unit, {
    State: [badge(unit.state), unit.cached && span("muted", " from the cache")],
    Runs: unit.command === null ? "a Python function" : code(unit.command),
    Arguments: unit.arguments,
    "Exit code": unit.exit_code,
    CPU: [`${counted(unit.cores, "core")} booked`,
      measured && `; ${number(unit.cpu_time / unit.duration)} used (${duration(unit.cpu_time)} in ${duration(unit.duration)})`],
    Memory: [`${unit.memory ? bytes(unit.memory) : "none"} booked`, unit.peak_memory > 0 && `; ${bytes(unit.peak_memory)} at its peak`],
    GPUs: unit.gpus > 0 ? `${number(unit.gpus)} booked` : null,
    Pilot: unit.pilot_id && linkTo("pilot", { uid: unit.pilot_id }),
    Uid: unit.uid,
    Sandbox: unit.sandbox,
    Metadata: unit.metadata && code(unit.metadata),
  });
  showOutput({ stdout: unit.stdout, stderr: unit.stderr }, unit.tries.length > 0 &&
    (ended ? "It printed nothing." : "Nothing yet. Output on a node's own disk appears when the unit ends."));
  const tries = unit.tries.map((each) => [
    clock(each.start_time),
    each.stop_time === null ? "" : duration(each.stop_time - each.start_time),
    clipped(each.places.map(({ node }) => node).join(", ")),
    [badge(each.state), " ", clipped(plainText(each.reason))],
  ]);
  fill("unit-past", heading("Tries"), table(["Started", "Took", "On", "Outcome"], tries, "It has not started."), historyOf(unit));
}

function showPilot(pilot) {
  fill("unit-actions");
  say("unit-note", "");
  showFacts(pilot, {
    State: badge(pilot.state),
    Resource: pilot.resource,
    Job: pilot.job,
    Nodes: pilot.nodes.join(", ") || null,
    Cores: pilot.cores,
    Memory: pilot.memory && bytes(pilot.memory),
    GPUs: pilot.gpus || null,
    "Time left": pilot.time_left && duration(pilot.time_left),
    Uid: pilot.uid,
  });
  showOutput({ log: pilot.log }, "Its log is empty.");
  fill("unit-past", historyOf(pilot));
}

// Keeps the output scrolled to its end, unless the reader has scrolled up. It stands still while text in it is selected.
function showOutput(streams, otherwise) {
  const selection = getSelection();
  if (!selection.isCollapsed && byId("unit-output").contains(selection.anchorNode)) return;
  const boxes = () => [...byId("unit-output").querySelectorAll("pre")];
  const following = (box) => box.scrollTop + box.clientHeight >= box.scrollHeight - 4;
  const held = boxes().filter((box) => !following(box));
  const names = Object.keys(streams).filter((name) => streams[name]);
  fill("unit-output",
    names.map((name) => element("div", { key: name }, heading(name), element("pre", { className: name }, terminal(streams[name])))),
    !names.length && otherwise && [heading("Output"), element("p", { className: "empty" }, otherwise)]);
  for (const box of boxes()) if (!held.includes(box)) box.scrollTop = box.scrollHeight;
}

const asked = (kind) => () => view()[kind] && { session: view().session, [kind]: view()[kind] };
const polls = [follow("unit", 1.5, asked("unit"), showUnit), follow("pilot", 3, asked("pilot"), showPilot)];

export const refreshDetails = () => Promise.all(polls.map((refresh) => refresh()));

export function noteSession(latest) {
  session = latest;
}

export function openDetails() {
  const wanted = view().unit ?? view().pilot;
  if (wanted === opened) return;
  opened = wanted;
  say("refusal", "");
  fill("unit-output");
  if (!wanted) dialog.close();
  refreshDetails();
}

// This is called directly, because the dialog's close event comes later and could undo a click on another unit.
function leave() {
  dialog.close();
  opened = null;
  change({ unit: "", pilot: "" });
}
byId("close").onclick = dialog.oncancel = leave;
// A selection that is dragged out of the panel ends in a click too, so only a press on the backdrop closes it.
dialog.onmousedown = (event) => event.target === dialog && event.offsetX < 0 && leave();
