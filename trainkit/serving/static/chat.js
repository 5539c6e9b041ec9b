// A conversation with a language model, or plain completion of a text. It sends only what its user has typed.

import { $, el, render } from "./dom.js";
import { duration } from "./format.js";
import { markdown } from "./markdown.js";
import { Reply } from "./reply.js";
import { textOf } from "./server.js";
import { empty, renderFollowing } from "./widgets.js";

const SILENCE = 3; // seconds without a token, after which the page says so
const COMPLETION_TOKENS = 256; // the API's own 16 would be a line
const STORED = "trainkit chat";
const FIELDS = ["message", "system", "max-tokens"]; // that outlast a reload
const touchScreen = matchMedia("(pointer: coarse)"); // its keyboard has no Shift-Enter, so Enter breaks the line

// A turn is {prompt, replies, isRepeat}, with a reply from each model that was asked. Completion has one turn at most.
const chat = { name: "Chat", turns: [], temperature: "" };
const completion = { name: "Completion", turns: [], temperature: "" };
let mode, chosenMode = chat, chosenName, besideName = "", model, beside, server, cluster, isStale;
let running = [], failure = null; // the replies that are being written; and {error, advice}

/** `latest` is null unless a language model is served, and `latestCluster` unless the page has the cluster's token.
 *
 * What was typed and said outlasts a change of model, and a reload of the tab.
 */
export function showChat(latest, latestCluster, stale) {
  $("chat").hidden = !latest;
  if (!latest) return;
  server = latest;
  cluster = latestCluster;
  isStale = stale;
  chooseModels();
}

function chooseModels() {
  const { models } = server.model;
  model = models.find(({ name }) => name === chosenName) ?? models[0];
  beside = models.find((other) => other.name === besideName && other !== model && (other.has_chat || !model.has_chat));
  setMode(model.has_chat ? chosenMode : completion);
}

function setMode(next) {
  const hasChanged = next !== mode;
  if (hasChanged) [mode, failure, $("temperature").value] = [next, null, next.temperature];
  draw();
  if (hasChanged) scrollToEnd();
}

const scrollToEnd = () => ($("transcript").scrollTop = $("transcript").scrollHeight);
const typedNumber = (id) => ($(id).value === "" ? undefined : $(id).valueAsNumber);
const ownTemperature = (asked) => (mode === chat ? asked.chat_temperature : asked.api_temperature);

/** Each model is given its own earlier replies, where it has any. */
function requestFor(asked, earlier, prompt) {
  const temperature = typedNumber("temperature") ?? (ownTemperature(asked) === asked.api_temperature ? undefined : ownTemperature(asked));
  const settings = { model: asked.name, max_tokens: typedNumber("max-tokens"), temperature };
  if (mode === completion) return ["v1/completions", { prompt, ...settings, max_tokens: settings.max_tokens ?? COMPLETION_TOKENS }];
  const replyIn = ({ replies }) => replies.find(({ modelName }) => modelName === asked.name) ?? replies[0];
  const messages = [
    ...($("system").value.trim() ? [{ role: "system", content: $("system").value }] : []),
    ...earlier.flatMap((turn) => [{ role: "user", content: turn.prompt }, { role: "assistant", content: replyIn(turn).text }]),
    { role: "user", content: prompt },
  ];
  return ["v1/chat/completions", { messages, ...settings }];
}

const isComplete = (turn) => turn.replies.every(({ outcome }) => outcome === "done");

/** Add a turn after `earlier`. It is taken back, and this returns false, if it has no text, or would replace a complete turn and is not one. */
async function ask(earlier, prompt) {
  const asked = mode, before = asked.turns, models = [model, beside].filter(Boolean), timer = setInterval(draw, 1000);
  const turn = { prompt, replies: models.map(({ name }) => new Reply(name)) }, turns = [...earlier, turn];
  const replaced = asked === chat && before[earlier.length];
  [asked.turns, asked.settled, running, failure] = [turns, replaced && isComplete(replaced) ? before : null, turn.replies, null];
  draw();
  scrollToEnd();
  await Promise.all(turn.replies.map((reply, place) => reply.stream(...requestFor(models[place], earlier, prompt), draw)));
  clearInterval(timer);
  const hasText = turn.replies.some(({ text, reasoning }) => text || reasoning);
  const isWithdrawn = asked.turns === turns && !isComplete(turn) && (!hasText || Boolean(asked.settled));
  if (isWithdrawn) asked.turns = before;
  const error = turn.replies.find((reply) => reply.error)?.error;
  [running, asked.settled] = [[], null];
  failure = error && { error, advice: hasText ? ` Press ${asked === chat ? "Retry" : "Send"} to ask again.` : "" };
  draw();
  return !isWithdrawn;
}

function settingsAreValid() {
  const invalid = $("settings").querySelector(":invalid");
  if (invalid) $("settings").open = true;
  return invalid?.reportValidity() ?? true;
}

async function send() {
  const box = $("message"), prompt = box.value;
  if (running.length || !settingsAreValid()) return;
  if (mode === completion) return void ask([], prompt); // the prompt stays in the box, to be edited
  if (!prompt.trim()) return box.focus();
  box.value = "";
  if (await ask(chat.turns, prompt)) return;
  box.value = [prompt, box.value].filter(Boolean).join("\n");
  if (failure) failure.advice = " Your message is back in the box, to send again.";
  draw();
}

async function retry() {
  const last = chat.turns.at(-1), isGreedy = (typedNumber("temperature") ?? ownTemperature(model)) === 0;
  if (!settingsAreValid() || !(await ask(chat.turns.slice(0, -1), last.prompt))) return;
  const turn = chat.turns.at(-1);
  if (turn) turn.isRepeat = isGreedy && turn.replies[0].text === last.replies[0].text;
  draw();
}

const stop = () => running.forEach((reply) => reply.stop());

function newChat() {
  stop();
  [chat.turns, chat.settled, failure] = [[], null, null];
  draw();
}

function replyView(prompt, reply) {
  const isNamed = reply.modelName !== model.name || server.model.models.length > 1;
  return el("div.answer.stack", { "aria-busy": reply.outcome === "running" },
    reply.reasoning && el("details.thinking", el("summary.muted.small", "Thinking"), el("p.text.muted", reply.reasoning)),
    mode === completion ? el("p.text.reply.continued", el("span.muted", prompt), reply.text)
      : $("markdown").checked ? el("div.reply.markdown", markdown(reply.text)) : el("p.text.reply", reply.text),
    el("p.muted.small", [isNamed && `by ${reply.modelName}`, ...reply.summary].filter(Boolean).join(" · ")));
}

const turnView = ({ prompt, replies }) => el("div.turn.stack", { "aria-busy": replies === running },
  mode === chat && el("p.text.user", prompt), el(replies.length > 1 ? "div.answers.two" : "div.answers", replies.map((reply) => replyView(prompt, reply))));

function causeOfSilence() {
  if (isStale) return "The server does not answer. Wait for it, or press Stop.";
  if (server.state === "loading") return "The nodes are loading layers.";
  return cluster?.open > running.length ? "The server has other requests too." : "";
}

/** What has happened since the last reply began. */
function notes() {
  const last = mode.turns.at(-1), since = last?.replies[0].created ?? Infinity;
  const silent = running.length && Math.min(...running.map((reply) => reply.secondsSilent));
  return [
    (cluster?.events ?? []).filter(({ is_warning, time }) => is_warning && time >= since).map(({ text }) => el("p.note.event", text)),
    silent >= SILENCE && el("p.note", { id: "silence" }, `No token for ${duration(silent)}. ${causeOfSilence()}`),
    last?.isRepeat && el("p.note", "At temperature 0 the reply is always the same. For another, raise it in the settings."),
    failure && el("p.note.bad", { role: "alert" }, textOf(failure.error), failure.advice),
  ];
}

function draw() {
  const isChat = mode === chat, isBusy = running.length > 0, { models } = server.model;
  const tab = (choice) => el("button", {
    role: "tab", "aria-selected": choice === mode, "aria-disabled": isBusy && choice !== mode, onclick: () => setMode((chosenMode = choice)),
  }, choice.name);
  const options = (listed) => listed.map(({ name }) => el("option", { key: name, value: name }, name));
  render($("chat-top"),
    model.has_chat ? el("div.tabs", { role: "tablist" }, [chat, completion].map(tab)) : el("h2", completion.name),
    isChat && el("button", { onclick: newChat, "aria-disabled": !chat.turns.length && !failure }, "New chat"));
  $("models").hidden = models.length < 2;
  render($("model"), options(models)).value = model.name;
  render($("beside"), el("option", { key: "", value: "" }, "No other"), options(models.filter((other) => other !== model && (other.has_chat || !model.has_chat)))).value = beside?.name ?? "";
  renderFollowing($("transcript"),
    mode.turns.map(turnView),
    !mode.turns.length && (isChat
      ? empty("Start a conversation", "Each message is sent with all earlier turns, and nothing is added.")
      : empty("Start a text", "The model continues it.")),
    notes());
  // Stop has a place of its own, so that a press which comes just too late does nothing.
  render($("chat-actions"),
    el("button.primary", { id: "send", onclick: send, "aria-disabled": isBusy }, "Send"),
    el("button", { id: "stop", onclick: stop, "aria-disabled": !isBusy }, "Stop"),
    isChat && el("button", { onclick: retry, "aria-disabled": isBusy || !chat.turns.length }, "Retry"),
    el("p.muted.small.grow", !touchScreen.matches && "Enter sends. Shift-Enter breaks the line. Escape stops a reply."));
  $("message").ariaLabel = $("message").placeholder = isChat ? "Message" : "Prompt";
  $("temperature").placeholder = ownTemperature(model);
  $("max-tokens").placeholder = isChat ? "default" : COMPLETION_TOKENS;
  $("system-field").hidden = $("markdown-field").hidden = !isChat;
  render($("settings").firstElementChild, isChat ? "System prompt and settings" : "Settings");
}

/** It is kept for this tab alone. A browser may refuse to store it. */
function store() {
  const modes = [chat, completion].map(({ turns, settled, temperature }) => ({ turns: settled ?? turns, temperature }));
  const kept = { modes, isChat: chosenMode === chat, chosenName, besideName, fields: FIELDS.map((id) => $(id).value), isMarkdown: $("markdown").checked };
  try {
    sessionStorage.setItem(STORED, JSON.stringify(kept));
  } catch { /* then a reload starts anew */ }
}

function restore() {
  try {
    const kept = JSON.parse(sessionStorage.getItem(STORED));
    const turnsOf = ({ turns }) => turns.map((turn) => ({ ...turn, replies: turn.replies.map(Reply.restored) }));
    [chat, completion].forEach((own, place) => Object.assign(own, kept.modes[place], { turns: turnsOf(kept.modes[place]) }));
    FIELDS.forEach((id, place) => ($(id).value = kept.fields[place]));
    [chosenMode, chosenName, besideName, $("markdown").checked] = [kept.isChat ? chat : completion, kept.chosenName, kept.besideName, kept.isMarkdown];
  } catch { /* nothing is stored */ }
}

restore();
addEventListener("pagehide", store);
document.addEventListener("visibilitychange", store); // a phone may discard a hidden tab with no further event
$("model").onchange = () => ((chosenName = $("model").value), chooseModels());
$("beside").onchange = () => ((besideName = $("beside").value), chooseModels());
$("markdown").onchange = draw;
$("temperature").oninput = () => (mode.temperature = $("temperature").value);
$("message").addEventListener("keydown", (event) => {
  const isComposing = event.isComposing || event.keyCode === 229; // Safari ends a composition before its Enter
  const breaksLine = event.shiftKey || (touchScreen.matches && !event.ctrlKey && !event.metaKey);
  if (event.key !== "Enter" || isComposing || breaksLine) return;
  event.preventDefault();
  if (!event.repeat) send();
});

document.addEventListener("keydown", ({ key, isComposing }) => key === "Escape" && !isComposing && stop());
