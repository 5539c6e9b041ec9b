// The review page: it polls the server, and draws the cards.

import { $, el, render } from "./dom.js";
import { number } from "./format.js";
import { HistoryCard } from "./history.js";
import { ItemCard } from "./item.js";
import { LearningCard } from "./learning.js";
import { retryImages } from "./parts.js";
import { poll } from "./server.js";
import { Session } from "./session.js";
import { stats } from "./widgets.js";

const waiters = []; // of those who wait for the next poll

/** Poll now. Resolves when that is over, also if it failed. */
const refresh = () => new Promise((resolve) => (waiters.push(resolve), pollNow()));

const session = new Session(draw, refresh);
const history = new HistoryCard(session, refresh), cards = [new ItemCard(session), new LearningCard(session, refresh), history];

function draw() {
  const { run, waiting, reviewed, unlearnt, problems, problem_count: problemCount } = session.state;
  render($("run"), run);
  render($("counts"), stats({ waiting: number(waiting), reviewed: number(reviewed), "not yet learnt": number(unlearnt) }));
  render($("problems"), problems.map((text) => el("p.note", text)),
    problemCount > problems.length && el("p.note", `And ${number(problemCount - problems.length)} more that could not be read.`));
  $("problems").hidden = !problemCount;
  for (const card of cards) card.draw();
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
