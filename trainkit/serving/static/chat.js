// A conversation with a language model, or plain completion of a text.

import { $, el, render } from "./dom.js";
import { duration } from "./format.js";
import { Reply } from "./reply.js";
import { empty, renderFollowing } from "./widgets.js";

const SILENCE = 3; // seconds without a token, after which the page says so
const touchScreen = matchMedia("(pointer: coarse)"); // its keyboard has no Shift-Enter, so Enter breaks the line

// A turn is {prompt, modelName, reply, isRepeat}. Completion has one turn at most. A small model follows a conversation best at
// temperature 0, and repeats itself in a completion at that temperature.
const chat = { name: "Chat", turns: [], temperature: "0" };
const completion = { name: "Completion", turns: [], temperature: "0.8" };
let mode, chosenMode = chat, chosenName, model, server, cluster, isStale, running = null, error = "";

/** `latest` is null unless a language model is served, and `latestCluster` unless the page has the cluster's token.
 *
 * What was typed and said outlasts a change of model.
 */
export function showChat(latest, latestCluster, stale) {
  $("chat").hidden = !latest;
  if (!latest) return;
  server = latest;
  cluster = latestCluster;
  isStale = stale;
  chooseModel(chosenName);
}

function chooseModel(name) {
  chosenName = name;
  model = server.model.models.find((served) => served.name === name) ?? server.model.models[0];
  setMode(model.has_chat ? chosenMode : completion);
}

function setMode(next) {
  const hasChanged = next !== mode;
  if (hasChanged) [mode, error, $("temperature").value] = [next, "", next.temperature];
  draw();
  if (hasChanged) scrollToEnd();
}

const scrollToEnd = () => ($("transcript").scrollTop = $("transcript").scrollHeight);

function requestFor(earlier, prompt) {
  const settings = { model: model.name, max_tokens: $("max-tokens").valueAsNumber, temperature: $("temperature").valueAsNumber };
  if (mode === completion) return ["v1/completions", { prompt, ...settings }];
  const messages = [
    ...($("system").value.trim() ? [{ role: "system", content: $("system").value }] : []),
    ...earlier.flatMap((turn) => [{ role: "user", content: turn.prompt }, { role: "assistant", content: turn.reply.text }]),
    { role: "user", content: prompt },
  ];
  return ["v1/chat/completions", { messages, ...settings }];
}

/** Add a turn after `earlier`. If it fails or is stopped before any text, the transcript is put back and this returns false. */
async function ask(earlier, prompt) {
  const asked = mode, before = asked.turns, reply = new Reply(), timer = setInterval(draw, 1000);
  const turns = [...earlier, { prompt, modelName: model.name, reply }];
  [asked.turns, running, error] = [turns, reply, ""];
  draw();
  scrollToEnd();
  await reply.stream(...requestFor(earlier, prompt), draw);
  clearInterval(timer);
  const isWithdrawn = asked.turns === turns && !reply.text && !reply.reasoning && reply.outcome !== "done";
  if (isWithdrawn) asked.turns = before;
  [running, error] = [null, reply.error];
  if (error && reply.text) error += ` Press ${asked === chat ? "Retry" : "Send"} to ask again.`;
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
  if (running || !settingsAreValid()) return;
  if (mode === completion) return void ask([], prompt); // the prompt stays in the box, to be edited
  if (!prompt.trim()) return box.focus();
  box.value = "";
  if (await ask(chat.turns, prompt)) return;
  box.value = [prompt, box.value].filter(Boolean).join("\n");
  if (error) error += " Your message is back in the box, to send again.";
  draw();
}

async function retry() {
  const last = chat.turns.at(-1), isGreedy = $("temperature").valueAsNumber === 0;
  if (!settingsAreValid() || !(await ask(chat.turns.slice(0, -1), last.prompt))) return;
  const turn = chat.turns.at(-1);
  if (turn) turn.isRepeat = isGreedy && turn.reply.text === last.reply.text;
  draw();
}

function newChat() {
  running?.stop();
  [chat.turns, error] = [[], ""];
  draw();
}

function turnView({ prompt, modelName, reply }) {
  return el("div.turn.stack", { "aria-busy": reply === running },
    mode === chat
      ? [el("p.text.user", prompt), reply.reasoning && el("details.thinking", el("summary.muted.small", "Thinking"), el("p.text.muted", reply.reasoning)),
        el("p.text.reply", reply.text)]
      : el("p.text.reply.continued", el("span.muted", prompt), reply.text),
    el("p.muted.small", [(modelName !== model.name || server.model.models.length > 1) && `by ${modelName}`, ...reply.summary].filter(Boolean).join(" · ")));
}

function causeOfSilence() {
  if (isStale) return "The server does not answer. Wait for it, or press Stop.";
  if (server.state === "loading") return "The nodes are loading layers.";
  return cluster?.open > 1 ? "The server has other requests too." : "";
}

/** What has happened since the last reply began. */
function notes() {
  const last = mode.turns.at(-1), since = last?.reply.created ?? Infinity, silent = running?.secondsSilent;
  return [
    (cluster?.events ?? []).filter(({ is_warning, time }) => is_warning && time >= since).map(({ text }) => el("p.note.event", text)),
    silent >= SILENCE && el("p.note", { id: "silence" }, `No token for ${duration(silent)}. ${causeOfSilence()}`),
    last?.isRepeat && el("p.note", "At temperature 0 the reply is always the same. For another, raise it in the settings."),
    error && el("p.note.bad", { role: "alert" }, error),
  ];
}

function draw() {
  const isChat = mode === chat, isBusy = Boolean(running);
  const tab = (choice) => el("button", {
    role: "tab", "aria-selected": choice === mode, "aria-disabled": isBusy && choice !== mode, onclick: () => setMode((chosenMode = choice)),
  }, choice.name);
  render($("chat-top"),
    model.has_chat ? el("div.tabs", { role: "tablist" }, [chat, completion].map(tab)) : el("h2", completion.name),
    isChat && el("button", { onclick: newChat, "aria-disabled": !chat.turns.length && !error }, "New chat"));
  $("model-field").hidden = server.model.models.length < 2;
  render($("model"), server.model.models.map(({ name }) => el("option", { key: name }, name)));
  $("model").value = model.name;
  renderFollowing($("transcript"),
    mode.turns.map(turnView),
    !mode.turns.length && (isChat
      ? empty("Start a conversation", "Each message is sent with the system prompt and all earlier turns.")
      : empty("Start a text", "The model continues it.")),
    notes());
  render($("chat-actions"),
    el("button.primary", { id: "send", onclick: () => (running ? running.stop() : send()) }, isBusy ? "Stop" : "Send"),
    isChat && el("button", { onclick: retry, "aria-disabled": isBusy || !chat.turns.length }, "Retry"),
    el("p.muted.small.grow", !touchScreen.matches && "Enter sends. Shift-Enter breaks the line. Escape stops a reply."));
  $("message").ariaLabel = $("message").placeholder = isChat ? "Message" : "Prompt";
  $("system-field").hidden = !isChat;
  render($("settings").firstElementChild, isChat ? "System prompt and settings" : "Settings");
}

$("model").onchange = () => chooseModel($("model").value);
$("temperature").oninput = () => (mode.temperature = $("temperature").value);
$("message").addEventListener("keydown", (event) => {
  const isComposing = event.isComposing || event.keyCode === 229; // Safari ends a composition before its Enter
  const breaksLine = event.shiftKey || (touchScreen.matches && !event.ctrlKey && !event.metaKey);
  if (event.key !== "Enter" || isComposing || breaksLine) return;
  event.preventDefault();
  if (!event.repeat) send();
});

document.addEventListener("keydown", ({ key, isComposing }) => key === "Escape" && !isComposing && running?.stop());
