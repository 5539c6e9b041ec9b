// The review page: it polls the server, and draws one of its two views.
//
// Only the item under review can be labelled, and only while it is on the screen. A past review is changed by making it that item.

import { $, el, render } from "./dom.js";
import { number } from "./format.js";
import { HistoryCard } from "./history.js";
import { ItemCard } from "./item.js";
import { LearningCard } from "./learning.js";
import { retryImages } from "./parts.js";
import { showSaves } from "./saves.js";
import { poll } from "./server.js";
import { Session } from "./session.js";
import { stats } from "./widgets.js";

const VIEWS = ["Review", "Past reviews"];
const waiters = []; // of those who wait for the next poll
let view = VIEWS[0];

/** Poll now. Resolves when that is over, also if it failed. */
const refresh = () => new Promise((resolve) => (waiters.push(resolve), pollNow()));

const session = new Session(draw, refresh);
const item = new ItemCard(session), learning = new LearningCard(session, refresh);
const history = new HistoryCard(session, refresh, (entry) => ((view = VIEWS[0]), session.open(entry), item.focus()));

function draw() {
  const { run, waiting, reviewed, unlearnt, reviewers, problems, problem_count: problemCount } = session.state, isReviewing = view === VIEWS[0];
  const show = (name) => ((view = name), draw(), name === VIEWS[0] ? item.focus() : history.reset());
  render($("run"), run);
  render($("counts"), stats({ waiting: number(waiting), reviewed: number(reviewed), "not yet learnt": number(unlearnt), reviewers: reviewers > 1 ? reviewers : null }));
  render($("views"), VIEWS.map((name) => el("button", { role: "tab", "aria-selected": name === view, onclick: () => show(name) }, name)));
  render($("problems"), problems.map((text) => el("p.note", text)),
    problemCount > problems.length && el("p.note", `And ${number(problemCount - problems.length)} more that could not be read.`));
  $("problems").hidden = !problemCount || !isReviewing;
  $("item").hidden = $("learning").hidden = $("saves").hidden = !isReviewing;
  $("history").hidden = isReviewing;
  item.draw();
  showSaves(session, item);
  learning.draw();
  if (!isReviewing) history.draw();
}

async function tick() {
  const waiting = waiters.splice(0);
  try {
    await session.refresh(history.query);
    retryImages();
    draw();
  } finally {
    for (const resolve of waiting) resolve();
  }
}

addEventListener("beforeunload", (event) => session.hasUnsaved && event.preventDefault());
const pollNow = poll(tick, 2000, "trainkit serve review");
