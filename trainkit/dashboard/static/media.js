// The images and audio of predictions. One that fails to load is tried again once the server says that it has the file.

import { el } from "./dom.js";
import { request } from "./server.js";
import { sharpen } from "./widgets.js";
import { routeOf, unlessGone, update } from "./view.js";

const AUDIO_KEYS = ["audio", "audio_path", "audio_filepath", "wav", "path", "file"];
const AUDIO_FILE = /\.(wav|mp3|ogg|opus|flac|m4a|aac)$/i;
const PROBLEMS = { unchecked: "could not be loaded.", missing: "is not in the run's folder.", unreadable: "cannot be opened by this browser." };
const failures = new Map(); // by address: the run, the problem, and the run's version when that was found
const retried = new Set(); // addresses that have not loaded since their second try

/** The keys of a record that `media` shows. */
export const mediaKeys = (record) => [
  typeof record.image === "string" && "image",
  AUDIO_KEYS.find((key) => typeof record[key] === "string" && AUDIO_FILE.test(record[key])),
].filter(Boolean);

export const media = (run, record) => mediaKeys(record).map((key) => {
  const file = record[key], isInline = file.startsWith("data:image/");
  const src = isInline ? file : routeOf(run, `media?${new URLSearchParams({ file })}`);
  if (failures.has(src)) return el("p.muted.small.text", `${isInline ? "The image" : file} ${PROBLEMS[failures.get(src).problem]}`);
  const onerror = () => (failures.set(src, isInline ? { problem: "unreadable" } : { run, problem: "unchecked" }), update());
  const succeeded = () => retried.delete(src);
  return key === "image"
    ? el("img.pixels", { src, alt: "", onerror, onload: (event) => (succeeded(), sharpen(event)) })
    : el("audio", { src, controls: true, preload: "metadata", onerror, onended: succeeded });
});

/** Find out why a run's files failed, and again whenever the run changes. During an outage this throws, and they wait. */
export async function recheck({ name, version }) {
  const due = [...failures].filter(([, failure]) => failure.run === name && failure.problem !== "unreadable" && failure.version !== version);
  await Promise.all(due.map(async ([src]) => {
    const response = await request(src).catch(unlessGone);
    response?.body.cancel();
    if (response && !retried.has(src)) failures.delete(src), retried.add(src);
    else failures.set(src, { run: name, problem: response ? "unreadable" : "missing", version });
  }));
}

/** After an outage, earlier failures are forgotten. */
export function forgetFailures() {
  failures.clear();
  retried.clear();
}
