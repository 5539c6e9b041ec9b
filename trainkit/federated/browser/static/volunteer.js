// The page behind an invite link. It trains nothing, and fetches no model or data, until it is asked to.

import { COLOURS, chart } from "./chart.js";
import { demoOf } from "./demo.js";
import { $, el, render } from "./dom.js";
import { number, percent } from "./format.js";
import { unpack, weightsFrom } from "./packed.js";
import { api, poll, request } from "./server.js";
import { Training } from "./training.js";
import { command, empty, stats, meter, state, table } from "./widgets.js";

const TEMPLATE_JOBS = "*";
const query = new URLSearchParams(location.search), invite = query.get("invite") ?? "", linkedJob = query.get("job") || null;
const headers = { "x-invite": encodeURIComponent(invite) }, asking = { headers, timeout: 10000 };
const routeOf = (id) => new URL(`jobs/${encodeURIComponent(id)}`, location).href;
const curve = chart("the validation loss");

let chosen = linkedJob; // once it is set, only the visitor changes it
let jobs = [], access = {}; // `access` has the `job` that the invite is valid for, or its `problem`
let shown = null; // the open job: {job, report, training, demo, hasModel, demoFailure, browser}
let absence = null; // why the chosen job is not open: {status, wasOpen}

/** For `catch`: a refusal with one of these statuses is an answer, and any other error stays one. */
const refusal = (...statuses) => (error) => {
  if (!statuses.includes(error.status)) throw error;
  return { status: error.status, problem: error.message };
};

async function refresh() {
  [jobs, access] = await Promise.all([
    api("jobs", asking), invite ? api(`invite?${new URLSearchParams({ job: linkedJob ?? "" })}`, asking).catch(refusal(401)) : {},
  ]);
  const id = (chosen ??= firstChoice()), job = jobs.find((one) => one.id === id);
  const report = id && await api(`${routeOf(id)}/metrics`, { headers }).catch(refusal(401, 404));
  if (chosen !== id) return; // another was picked meanwhile, and its refresh is next
  if (job && !report.problem) open(job, report);
  else if (report?.problem) close(report.status);
  if (access.problem) shown?.training.stop();
  draw();
  await askIfBrowserCan(shown);
}

/** An MLP needs no asking. For another model the coordinator has to export a graph, which asking starts. */
async function askIfBrowserCan(asked) {
  if (!asked || asked.job.in_browser || !isInvitedTo(asked.job) || isEnded(asked.job)) return;
  asked.browser = await api(`${routeOf(asked.job.id)}/browser`, { headers }).catch(refusal(401, 404));
  draw();
}

const isInvitedTo = (job) => [TEMPLATE_JOBS, job.id].includes(access.job) && (!job.sites || job.sites.includes(access.site));
const isEnded = (job) => ["done", "cancelled"].includes(job.status);

/** For a link that names no job. A bad invite opens none, since nobody knows which job it was for. */
function firstChoice() {
  if (access.problem) return null;
  if (access.job && access.job !== TEMPLATE_JOBS) return access.job;
  return (jobs.find(({ status }) => status === "running") ?? jobs[0])?.id ?? null;
}

function open(job, report) {
  if (shown?.job.id !== job.id || shown.job.created !== job.created) {
    shown?.training.stop();
    shown = { training: new Training(job, routeOf(job.id), headers["x-invite"], hear), demo: demoOf(job, report.chars) };
  }
  Object.assign(shown, { job, report });
  absence = null;
  const points = [report.start, ...report.metrics];
  curve.draw([{ name: "validation loss", colour: COLOURS[0], x: points.map(({ round }) => round), y: points.map((point) => point.val_loss) }], { xName: "round" });
}

function close(status) {
  absence = { status, wasOpen: shown?.job.id === chosen || Boolean(absence?.wasOpen) };
  const training = shown?.training;
  shown = null;
  training?.stop();
}

function choose(id) {
  [chosen, absence] = [id, null];
  query.set("job", id);
  history.replaceState(null, "", `?${query}`);
  draw();
  refreshNow();
}

function hear({ weights, isOver, wasStopped }) {
  if (weights) showModel(weights);
  if (isOver) refreshNow();
  if (isOver && !wasStopped && shown.demo) fetchModel(); // the last round's result
  draw();
}

function showModel(weights) {
  if (!shown.demo) return;
  shown.demo.use(weights);
  Object.assign(shown, { hasModel: true, demoFailure: null });
}

async function fetchModel() {
  const asked = shown;
  try {
    const buffer = await (await request(`${routeOf(asked.job.id)}/weights`, { headers })).arrayBuffer();
    if (asked === shown) showModel(weightsFrom(...unpack(buffer)));
  } catch (error) {
    asked.demoFailure = error.message;
  }
  draw();
}

function draw() {
  render($("main"), access.problem && el("p.note.bad", { id: "invite", role: "alert" }, access.problem), shown ? jobView(shown) : noJobView());
}

function noJobView() {
  const isLoading = chosen && !absence, others = jobs.filter(({ id }) => id !== chosen);
  if (isLoading) return el("p.muted", "Loading…");
  return el("div.stack", { id: "nothing" }, empty(...whyNoJob()), others.length > 0 && el("section.card.stack", el("h2", "Other jobs here"),
    others.map(({ id, name, status }) => el("div.row", { key: id }, el("button.text", { onclick: () => choose(id) }, name), state(status)))));
}

function whyNoJob() {
  if (absence?.wasOpen && absence.status === 404) return ["This job has been deleted", `Its owner has deleted “${chosen}”. This tab is not training.`];
  if (absence?.status === 404) return ["There is no such job", `The link names “${chosen}”. That job has been deleted, or the link is cut short.`];
  if (access.problem) return ["This link opens no job"];
  if (absence && invite) return ["The invite is for another job", `It is not valid for “${chosen}”. Ask that job's owner for a link.`];
  return invite ? ["There is no job yet", "The page keeps looking."] : ["This link has no invite", "Open the whole link that the job's owner sent."];
}

function jobView({ job, report, training, demo, hasModel, demoFailure, browser }) {
  const accuracy = report.metrics.at(-1)?.val_acc, isOpen = job.status === "running";
  const card = (title, ...content) => el("section.card", { key: title }, el("h2", title), content);
  const list = (id, title, content) => card(title, el("div", { id, tabindex: 0, role: "group", "aria-label": title }, content));
  return el("div.stack", { id: "job" },
    jobs.length > 1 && el("label", "Job ", el("select", { id: "jobs", disabled: training.isOn, onchange: ({ target }) => choose(target.value) },
      jobs.map(({ id, name, status }) => el("option", { key: id, value: id, selected: id === chosen }, `${name} (${status})`)))),
    el("div.row", { id: "title" }, el("h1", job.name), state(job.status)),
    el("div.stack", { id: "figures" }, stats({
      "rounds closed": `${job.round} / ${job.target_rounds}`, "validation loss": number(job.val_loss),
      accuracy: accuracy == null ? null : percent(accuracy), parameters: number(job.parameters),
      "updates this round": isOpen ? `${report.open_updates} / ${job.k}` : null, "volunteers here": isOpen ? number(report.present) : null,
    }), meter(job.round / job.target_rounds)),
    controls(job, training, browser),
    el("div.grid",
      card("Validation loss, by round", curve),
      demo && card("The model at work", el("div.stack", { id: "demo" },
        hasModel ? demo : el("div", el("button", { onclick: fetchModel }, "Try the model as it is now")), demoFailure && el("p.bad", demoFailure))),
      list("contributors", "Contributors", contributors(report.contributors)),
      training.turns.length > 0 && list("receipts", "Your receipts", receipts(training.turns))));
}

function controls(job, training, browser) {
  const isInvited = isInvitedTo(job), isOver = isEnded(job), canTrain = job.in_browser || ["preparing", "ready"].includes(browser?.state);
  const canStart = !training.isOn && !isOver && chosen === job.id, { text, share, hasFailed } = training.doing;
  const start = () => canStart && training.start(access.site ?? $("name").value);
  return el("section.card.stack",
    // The form has no submit button, so Enter in the name starts and never stops.
    isInvited && canTrain && el("form.row", { onsubmit: (event) => (event.preventDefault(), start()) },
      access.site ? el("span", "You train as ", el("b", el("bdi", access.site))) : el("input", { id: "name", maxlength: 60, placeholder: "Your name, as others will see it", "aria-label": "Your name", readonly: training.isOn || isOver }),
      el(training.isOn ? "button" : "button.primary", { id: "toggle", "aria-disabled": !training.isOn && !canStart, onclick: () => (training.isOn ? training.stop() : start()) },
        training.isOn ? "Stop" : "Start"),
      el(hasFailed ? "span.grow.bad" : "span.grow", { id: "doing", role: "status" }, text)),
    training.isOn && meter(share),
    el("div.stack", { id: "how" }, isOver ? el("p.muted", `This job is ${job.status}, and needs no more help.`)
      : isInvited ? (canTrain || browser) && howToTrain(job, canTrain, browser?.reason)
      : job.sites && access.job ? el("p.muted", "Only its named sites train this job, each with its own link from the owner.")
      : el("p.muted", `${access.job ? "Your invite is for another job. " : ""}To train this job, you need an invite link from its owner.`)));
}

function howToTrain(job, canTrain, reason) {
  return [
    el("p.muted", canTrain
      ? "Start fetches the model and a part of the data, and keeps one core of this device busy until you stop or close the tab. Only your name and the changed weights are sent. From a terminal, this does the same:"
      : `A browser cannot train this job. ${reason ?? ""} With trainkit installed, this command trains it, on a GPU if you have one:`),
    command(`trainkit volunteer "${new URL(`?${new URLSearchParams({ invite, job: job.id })}`, location)}"${job.local_data ? " --data PATH" : ""}`),
    job.has_code && el("p.note", "From a terminal, this job runs its owner's Python on your machine. If you trust them, add --trust-code."),
  ];
}

function contributors(counts) {
  if (!counts.length) return el("p.muted", "Nobody yet.");
  return table(["name", "updates"], counts.map(([name, count]) => [el("bdi", name), number(count)]), { keys: counts.map(([name]) => name) });
}

function receipts(turns) {
  return table(["round", "training loss", "examples/s", "receipt"], turns.map(({ round, loss, rate, sig, detail }) => [
    round, number(loss), number(Math.round(rate)), sig ? el("code", { title: sig }, sig.slice(0, 10)) : el("span.bad", detail),
  ]), { keys: turns.map((turn) => turn.number) });
}

addEventListener("pagehide", () => shown?.training.stop());
const refreshNow = poll(refresh, 1500, "trainkit serve coordinator");
