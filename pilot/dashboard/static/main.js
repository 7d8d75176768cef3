// The list of Sessions, and the chosen one.

import { follow } from "./api.js";
import { seriesChart, timelineChart } from "./charts.js";
import {
  GROUPS, address, badge, byId, capital, clipped, clock, counted, duration, element, fill, isFinal, number, place, say,
  span, table, unitLink,
} from "./dom.js";
import { openUnit } from "./unit.js";

const ADVICE = {
  "No pilot": "Units are waiting, and there is no pilot to run them. Add one with `pilot add`, or resume the Session.",
  "No service": "This Session's service is not running, so this is its last recorded state. `pilot serve` starts it.",
};
let [chosen, session, range, page] = [undefined, null, {}, 0];

const sum = (values) => values.reduce((total, value) => total + value, 0);
const inGroup = (each, group) => sum(GROUPS[group].map((state) => each.units[state] ?? 0));
const total = (each) => sum(Object.values(each.units));
const unfinished = (each) => inGroup(each, "waiting") + inGroup(each, "running");
const livePilots = (each) => each.pilots.filter((pilot) => !isFinal(pilot.state));

function condition(each) {
  if (!unfinished(each)) {
    if (!total(each)) return ["No units", "canceled"];
    if (inGroup(each, "failed")) return [`${number(inGroup(each, "failed"))} failed`, "failed"];
    return inGroup(each, "canceled") ? [`${number(inGroup(each, "canceled"))} canceled`, "canceled"] : ["Done", "done"];
  }
  if (!livePilots(each).length) return ["No pilot", "waiting"];
  if (!each.served) return ["No service", "waiting"];
  return inGroup(each, "running") ? ["Running", "running"] : ["Waiting", "waiting"];
}

const conditionBadge = (each) => span(`badge ${condition(each)[1]}`, condition(each)[0]);

const progress = (each) =>
  span("progress", ["done", "failed", "canceled", "running", "waiting"].filter((group) => inGroup(each, group))
    .map((group) => element("span", { className: group, style: `flex-grow: ${inGroup(each, group)}` })));

function showSessions({ sessions, more }) {
  byId("welcome").hidden = Boolean(sessions.length || chosen);
  if (!chosen && sessions.length) location.replace(address(sessions[0].uid));
  fill("sessions", sessions.map((each) =>
    element("a", { href: address(each.uid), ariaCurrent: each.uid === chosen ? "page" : null },
      clipped(each.uid), progress(each),
      span("bar", element("small", {}, counted(total(each), "unit")), conditionBadge(each)))),
  more && element("small", {}, "`pilot sessions` lists the older ones."));
}

function showSession(answer) {
  const earlier = session;
  session = answer;
  byId("session").hidden = false;
  const [all, left] = [total(session), unfinished(session)];
  const share = all ? `${Math.floor((100 * (all - left)) / all)}%` : "";
  document.title = `${left ? `${share} · ` : ""}${session.uid} · Pilot`;
  fill("heading", element("div", { className: "bar" },
    element("h1", {}, session.uid, " ", conditionBadge(session)),
    span("muted", `${number(all - left)} of ${counted(all, "unit")} finished · created ${clock(session.created)}`,
      session.closed && " · closed")), progress(session));
  say("stuck", ADVICE[condition(session)[0]]?.split("`")
    .map((part, index) => (index % 2 ? element("code", {}, part) : part)));
  showCounts();
  fill("pilots", table(["Pilot", "State", "Resource", "Cores", "GPUs", "Time left"],
    session.pilots.toSorted((one, other) => isFinal(one.state) - isFinal(other.state)).map((pilot) => [
      [clipped(pilot.name || pilot.uid), pilot.reason && element("small", { className: "wrap" }, pilot.reason)],
      badge(pilot.state),
      clipped(pilot.resource + (pilot.job && pilot.resource !== "localhost" ? `, job ${pilot.job}` : "")),
      pilot.cores,
      pilot.nodes.length > 0 && pilot.gpus,
      pilot.state === "Active" && pilot.time_left === null ? span("muted", "no limit") : duration(pilot.time_left),
    ]), "This Session has had no pilot."));
  if (!earlier) details.forEach((refresh) => refresh());
  else if (earlier.units.Failed !== session.units.Failed) refreshFailures();
}

function showCounts() {
  fill("counts", Object.entries(GROUPS).map(([group, states]) => {
    const parts = states.filter((state) => session.units[state]);
    const detail = parts.map((state) => `${number(session.units[state])} ${state}`).join("\n");
    const onclick = () => {
      byId("state").value = states.join();
      turnTo(0);
      byId("units-card").scrollIntoView();
    };
    return element("button", { className: `card count ${group}`, title: detail, onclick },
      span("muted", capital(group)), element("strong", {}, number(inGroup(session, group))));
  }));
}

function showFailures({ causes, read }) {
  byId("failures-card").hidden = !causes.length;
  fill("failures-note", "by cause", read < inGroup(session, "failed") && `; the newest ${number(read)}`);
  fill("failures", table(["Units", "Cause", "Example"],
    causes.slice(0, 50).map((each) => [number(each.count), clipped(each.cause), unitLink(each)]), ""));
}

function showUnits({ rows, total: found, page: shown, size }) {
  page = shown;
  fill("units", table(["Unit", "State", "Command", "Started", "Took", "Reason"], rows.map((unit) => [
    unitLink(unit),
    badge(unit.state),
    unit.command === null
      ? clipped(`Python function${unit.arguments ? ` (${unit.arguments})` : ""}`, "muted")
      : clipped(unit.command, "code"),
    clock(unit.start_time),
    duration(unit.duration),
    clipped(unit.reason),
  ]), total(session) ? "No unit matches." : "No units have been submitted."));
  fill("range", found > 0 && `${number(page * size + 1)}–${number(page * size + rows.length)} of ${number(found)}`);
  byId("previous").disabled = !page;
  byId("next").disabled = (page + 1) * size >= found;
}

function zoom(wanted) {
  range = wanted;
  byId("zoom-hint").hidden = "since" in range;
  byId("unzoom").hidden = !("since" in range);
  refreshActivity();
  refreshTimeline();
}

function turnTo(wanted) {
  page = wanted;
  refreshUnits();
}

const plots = [
  seriesChart("throughput", [["done", "Done", "done"], ["failed", "Failed", "failed"]], zoom),
  ...["cores", "gpus"].map((id) =>
    seriesChart(id, [[id, "Held", "running"], [`${id}_total`, "In pilots", "muted"]], zoom)),
];
const showTimeline = timelineChart("timeline", zoom, (unit) => (location.hash = address(chosen, unit)));

const about = (more) => session && { session: chosen, ...more };
// Without a live pilot, a Session's charts and tables change only when its summary does, so polling can pause.
const version = () => (session && !livePilots(session).length ? JSON.stringify(session) : null);
const refreshSessions = follow("sessions", 3, () => ({}), showSessions);
const refreshSession = follow("session", 1, () => chosen && { session: chosen }, showSession);
const refreshActivity = follow("activity", 2, () => about(range), (activity) => {
  byId("charts").hidden = session.pilots.every((pilot) => pilot.start_time === null);
  byId("gpus").parentElement.hidden = !session.pilots.some((pilot) => pilot.gpus);
  plots.forEach((show) => show(activity));
}, version);
const refreshTimeline = follow("timeline", 2, about, (timeline) => {
  byId("timeline-card").hidden = !timeline.bars.length;
  showTimeline(timeline, range, session.pilots);
}, version);
const refreshUnits = follow("units", 2, () =>
  about({ state: byId("state").value, search: byId("search").value, newest_first: byId("order").value, page }),
showUnits, version);
const refreshFailures = follow("failures", 10, about, showFailures, version);
const details = [refreshUnits, refreshActivity, refreshTimeline, refreshFailures];

function navigate() {
  if (place().session !== chosen || !chosen) {
    [chosen, session, page] = [place().session, null, 0];
    for (const id of ["session", "charts", "timeline-card", "failures-card"]) byId(id).hidden = true;
    fill("units");
    byId("search").value = byId("state").value = "";
    zoom({});
    [refreshSessions, refreshSession, ...details].forEach((refresh) => refresh());
  }
  openUnit();
}

fill("state", new Option("All states", ""), Object.entries(GROUPS).map(([group, states]) => [
  new Option(capital(group), states.join()),
  states.length > 1 && states.map((state) => new Option(`\u2003${state}`, state)),
]));
let typing;
byId("search").oninput = () => {
  clearTimeout(typing);
  typing = setTimeout(() => turnTo(0), 200);
};
byId("state").onchange = byId("order").onchange = () => turnTo(0);
byId("previous").onclick = () => turnTo(page - 1);
byId("next").onclick = () => turnTo(page + 1);
byId("unzoom").onclick = () => zoom({});
addEventListener("hashchange", navigate);
navigate();
