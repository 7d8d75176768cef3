// The list of Sessions, and the chosen one.

import { actionButton, handleActions, nextPilot, retryNote } from "./actions.js";
import { follow } from "./api.js";
import { seriesChart, timelineChart } from "./charts.js";
import { noteSession, openDetails, refreshDetails } from "./details.js";
import {
  GROUPS, badge, byId, bytes, capital, clipped, clock, code, counted, duration, element, fill, isFinal, number, say, span,
  table,
} from "./dom.js";
import { plainText } from "./terminal.js";
import { address, change, linkTo, view } from "./view.js";

let [shown, session, causes, secondsLeft] = [{}, null, [], null];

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
  if (each.paused && !inGroup(each, "running")) return ["Paused", "waiting"];
  if (!livePilots(each).length) return ["No pilot", "waiting"];
  if (!each.served) return ["No service", "waiting"];
  return inGroup(each, "running") ? ["Running", "running"] : ["Waiting", "waiting"];
}

const conditionBadge = (each) => span(`badge ${condition(each)[1]}`, condition(each)[0]);

const progress = (each) =>
  span("progress", ["done", "failed", "canceled", "running", "waiting"].filter((group) => inGroup(each, group))
    .map((group) => element("span", { className: group, style: `flex-grow: ${inGroup(each, group)}` })));

function showSessions({ sessions, more }) {
  byId("welcome").hidden = Boolean(sessions.length || shown.session);
  if (!shown.session && sessions.length) change({ session: sessions[0].uid }, { replace: true });
  fill("sessions", sessions.map((each) =>
    element("a", { key: each.uid, href: address({ session: each.uid }), ariaCurrent: each.uid === shown.session ? "page" : null },
      clipped(each.uid), progress(each),
      span("bar", element("small", {}, counted(total(each), "unit")), conditionBadge(each)))),
  more && element("small", {}, code("pilot sessions"), " lists the older ones."));
}

function showSession(answer) {
  const earlier = session;
  session = answer;
  noteSession(session);
  byId("session").hidden = false;
  showHeading();
  showAdvice();
  showCounts();
  showPilots();
  say("retry-note", session.without_pilot.length > 0 && retryNote(session));
  if (!earlier) parts.forEach((refresh) => refresh());
  else if (earlier.units.Failed !== session.units.Failed && !failuresPending) refreshFailuresSoon();
}

function showHeading() {
  const [all, left] = [total(session), unfinished(session)];
  const share = all ? `${Math.floor((100 * (all - left)) / all)}%` : "";
  document.title = `${left ? `${share} · ` : ""}${session.uid} · Pilot`;
  fill("heading", element("div", { className: "bar" },
    element("h1", {}, session.uid, " ", conditionBadge(session)),
    span("muted", `${number(all - left)} of ${counted(all, "unit")} finished`,
      left > 0 && secondsLeft !== null && [" · ", element("strong", {}, `about ${duration(roughly(secondsLeft))} left`)],
      ` · created ${clock(session.created)}`, session.closed && " · closed")), progress(session));
}

const roughly = (seconds) => (seconds < 120 ? Math.ceil(seconds) : 60 * Math.round(seconds / 60));

// Says why the Session cannot go on, and what to do.
function showAdvice() {
  const [state, last] = [condition(session)[0], session.pilots.at(-1)];
  const line = (...children) => element("p", {}, children);
  const lines = [
    last?.state === "Failed" && !livePilots(session).length &&
      line(`The last pilot${last.job && last.resource !== "localhost" ? ` (job ${last.job})` : ""} failed: ${plainText(last.reason)} `,
        linkTo("pilot", { uid: last.uid, name: "See its log" })),
    state === "No pilot" && line("Units are waiting, and there is no pilot to run them."),
    state === "No pilot" && session.without_pilot.length > 0 &&
      line(actionButton("Start a pilot", "retry", { waiting: true }, { className: "primary" }),
        `On ${nextPilot(session)}. For another kind, use `, code("pilot add"), "."),
    state === "No service" &&
      line("This Session's service is not running, so this is its last recorded state. ", code("pilot serve"), " starts it."),
    session.paused && line("This Session is paused, so waiting units do not start. ", code("pilot resume"), " lets it go on."),
  ].filter(Boolean);
  say("stuck", lines.length > 0 && lines);
}

function showCounts() {
  fill("counts", Object.entries(GROUPS).map(([group, states]) => {
    const title = states.filter((state) => session.units[state]).map((state) => `${number(session.units[state])} ${state}`);
    return element("button", { className: `card count ${group}`, title: title.join("\n"), onclick: () => list({ state: states.join() }) },
      span("muted", capital(group)), element("strong", {}, number(inGroup(session, group))));
  }));
}

function showPilots() {
  const pilots = session.pilots.toReversed().toSorted((one, other) => isFinal(one.state) - isFinal(other.state));
  const note = (text) => text && element("small", { className: "wrap" }, plainText(text));
  fill("pilots", table(["Pilot", "State", "Resource", "Cores", "GPUs", "Time left"], pilots.map((pilot) => [
    [linkTo("pilot", pilot), note(pilot.reason)],
    badge(pilot.state),
    [clipped(pilot.resource), pilot.job && pilot.resource !== "localhost" && note(`job ${pilot.job}`)],
    pilot.cores,
    pilot.gpus > 0 && pilot.gpus,
    pilot.state === "Active" && pilot.time_left === null ? span("muted", "no limit") : duration(pilot.time_left),
  ]), "This Session has had no pilot.", pilots.map(({ uid }) => uid)));
}

function showFailures(answer) {
  causes = answer.causes;
  byId("failures-card").hidden = !causes.length;
  fill("failures-note", "by cause", answer.others > 0 && `; ${number(answer.others)} more have rarer ones`);
  fill("failures", table(["Units", "Cause", ""], causes.map((each) => [
    element("strong", {}, number(each.count)),
    [element("button", { className: "link wrap", title: "List these units", onclick: () => list({ cause: each.id, search: "" }) },
      each.cause || "no reason is known"), !each.alike && element("small", {}, "The others differ in a path, a number or a name.")],
    actionButton(`Retry ${number(each.count)}`, "retry", { cause: each.id }),
  ]), "", causes.map(({ id }) => id)));
  showChosenCause();
}

function showChosenCause() {
  const cause = causes.find(({ id }) => id === shown.cause)?.cause ?? "a cause that no unit has now";
  byId("cause").hidden = !shown.cause;
  fill("cause-text", shown.cause && `Failed like: ${cause}`);
}

function showForecast({ time_left: seconds, usage }) {
  secondsLeft = seconds;
  showHeading();
  byId("usage-card").hidden = !usage.length;
  const both = (median, most, words) => (most === null ? "" : [words(median), span("muted", `, at most ${words(most)}`)]);
  const load = (cores) => (cores < 0.01 ? "< 0.01" : number(cores));
  fill("usage", table(["Units", "Cores booked", "Cores used", "Memory booked", "Peak memory", "Time"], usage.map((row) => [
    number(row.units),
    number(row.cores),
    both(row.median_cores, row.most_cores, load),
    row.memory ? bytes(row.memory) : span("muted", "none"),
    both(row.median_memory, row.most_memory, bytes),
    both(row.median_duration, row.most_duration, duration),
  ]), ""));
}

function showUnits({ rows, total: found, page, size }) {
  if (page !== Number(shown.page ?? 0)) change({ page }, { replace: true });
  fill("units", table(["Unit", "State", "Command", "Started", "Took", "Memory", "Reason"], rows.map((unit) => [
    linkTo("unit", unit),
    badge(unit.state),
    unit.command === null
      ? clipped(`Python function${unit.arguments ? ` (${unit.arguments})` : ""}`, "muted")
      : clipped(unit.command, "code"),
    clock(unit.start_time),
    duration(unit.duration),
    unit.peak_memory > 0 && [bytes(unit.peak_memory), unit.memory > 0 && span("muted", ` of ${bytes(unit.memory)}`)],
    clipped(plainText(unit.reason)),
  ]), total(session) ? "No unit matches." : "No units have been submitted.", rows.map(({ uid }) => uid)));
  fill("range", found > 0 && `${number(page * size + 1)}–${number(page * size + rows.length)} of ${number(found)}`);
  byId("previous").disabled = !page;
  byId("next").disabled = (page + 1) * size >= found;
}

function list(filter) {
  change({ state: "", cause: "", page: 0, ...filter });
  byId("units-card").scrollIntoView();
}

const zoom = ({ since, until }) => change({ since: since?.toFixed(3), until: until?.toFixed(3) });
const range = () => (shown.since && shown.until ? { since: Number(shown.since), until: Number(shown.until) } : {});

const plots = [
  seriesChart("throughput", [["done", "Done", "done"], ["failed", "Failed", "failed"]], zoom),
  ...["cores", "gpus"].map((id) =>
    seriesChart(id, [[id, "Booked", "running"], [`${id}_total`, "In pilots", "muted"]], zoom)),
];
const showTimeline = timelineChart("timeline", zoom, (unit) => change({ unit }));

const about = (more) => session && { session: shown.session, ...more };
// Without a live pilot, a Session's charts and tables change only when its summary does, so polling can pause.
const version = () => (session && !livePilots(session).length ? JSON.stringify(session) : null);
const refreshSessions = follow("sessions", 3, () => ({}), showSessions);
const refreshSession = follow("session", 1, () => shown.session && { session: shown.session }, showSession, { vital: true });
const refreshActivity = follow("activity", 2, () => about(range()), (activity) => {
  byId("charts").hidden = session.pilots.every((pilot) => pilot.start_time === null);
  byId("gpus").parentElement.hidden = !session.pilots.some((pilot) => pilot.gpus);
  plots.forEach((show) => show(activity));
}, { version });
const refreshTimeline = follow("timeline", 2, () => about(range()), (timeline) => {
  byId("timeline-card").hidden = !timeline.bars.length && !shown.since;
  showTimeline(timeline, range(), session.pilots);
}, { version });
const refreshUnits = follow("units", 2, () => {
  const { state = "", search = "", cause = "", order, page = 0 } = shown;
  return about({ state, search, cause, page, newest_first: order === "newest" });
}, showUnits, { version });
const refreshFailures = follow("failures", 10, about, showFailures, { version });
const refreshForecast = follow("forecast", 4, about, showForecast, { version });
const parts = [refreshUnits, refreshActivity, refreshTimeline, refreshFailures, refreshForecast];

// Grouping reads every failure, so only one such request is out at a time.
let failuresPending = false;
async function refreshFailuresSoon() {
  failuresPending = true;
  await refreshFailures();
  failuresPending = false;
}

// Brings the page into line with its address.
function navigate() {
  const before = shown;
  shown = view();
  const changed = (...names) => names.some((name) => before[name] !== shown[name]);
  for (const id of ["search", "state", "order"]) if (changed(id, "session")) byId(id).value = shown[id] ?? "";
  byId("zoom-hint").hidden = "since" in range();
  byId("unzoom").hidden = !("since" in range());
  if (changed("session") || !shown.session) {
    [session, causes, secondsLeft] = [null, [], null];
    for (const id of ["session", "charts", "timeline-card", "failures-card", "usage-card", "outcome"]) byId(id).hidden = true;
    fill("units");
    [refreshSessions, refreshSession, ...parts].forEach((refresh) => refresh());
  } else {
    // The links in both tables hold the view, so they are made again.
    if (changed("search", "state", "order", "cause", "page", "since", "until")) refreshUnits();
    if (session) showPilots();
    if (changed("since", "until")) [refreshActivity, refreshTimeline].forEach((refresh) => refresh());
  }
  showChosenCause();
  openDetails();
}

fill("state", new Option("All states", ""), Object.entries(GROUPS).map(([group, states]) => [
  new Option(capital(group), states.join()),
  states.length > 1 && states.map((state) => new Option(`\u2003${state}`, state)),
]));
fill("retry-all", actionButton("Retry all", "retry", { all: true }));
let typing;
byId("search").oninput = () => {
  clearTimeout(typing);
  typing = setTimeout(() => {
    shown.search = byId("search").value || undefined; // Keys that are typed meanwhile must not be overwritten.
    change({ search: shown.search, page: 0 }, { replace: true });
    refreshUnits();
  }, 200);
};
for (const id of ["state", "order"]) byId(id).onchange = () => change({ [id]: byId(id).value, page: 0 });
byId("previous").onclick = () => change({ page: Number(shown.page ?? 0) - 1 });
byId("next").onclick = () => change({ page: Number(shown.page ?? 0) + 1 });
byId("any-cause").onclick = () => change({ cause: "", page: 0 });
byId("unzoom").onclick = () => zoom({});
handleActions(() => Promise.all([refreshSession, refreshUnits, refreshFailures, refreshDetails].map((refresh) => refresh())));
addEventListener("hashchange", navigate);
navigate();
