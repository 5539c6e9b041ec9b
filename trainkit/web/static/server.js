// Talking to the page's server: requests, downloads, and polling with a banner for when it does not answer.

import { create, el, render } from "./dom.js";

const SLOW = 2000; // milliseconds after which a poll is slow enough to check the server's health
const FROZEN = 3000; // milliseconds that the health check may take

/** `status` is the response's, or 0 if there was none. `param` is the field of the request that is at fault. */
export class RequestError extends Error {
  constructor(status, text, param) {
    super(text);
    Object.assign(this, { status, param, at: new Date() });
  }
}

let lastAnswer = 0; // when the server last answered anything

/** An error's message, as it is true now. */
export const textOf = (error) => (error.status === 0 && lastAnswer > error.at
  ? `The server did not answer at ${error.at.toLocaleTimeString()}, and is back now.` : error.message);

function noAnswer() {
  throw new RequestError(0, "The server does not answer.");
}

/** A response that is ok. Any other throws `RequestError`, with the server's own message. */
export async function request(path, { json, timeout = 60000, ...options } = {}) {
  if (json !== undefined) {
    options = { method: "POST", ...options, body: JSON.stringify(json) };
    options.headers = { ...options.headers, "content-type": "application/json" };
  }
  const response = await fetch(path, { signal: AbortSignal.timeout(timeout), ...options }).catch(noAnswer);
  lastAnswer = Date.now();
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  throw new RequestError(response.status, body.error?.message ?? body.error ?? body.detail ?? response.statusText, body.error?.param);
}

export const api = async (path, options) => (await request(path, options)).json().catch(noAnswer); // it may die in mid-reply

/** Save a reply as a file. If the request fails this throws, where a link would replace the page with an error. */
export async function download(path, name) {
  const href = URL.createObjectURL(await (await request(path, { timeout: 600e3 })).blob().catch(noAnswer));
  create(el("a", { href, download: name })).click();
  setTimeout(() => URL.revokeObjectURL(href), 60000);
}

/** Call `tick` every `ms` while the page is in view. Returns a function that calls it at once.
 *
 * While it fails, or the server is frozen, a banner says so and the body has the class "stale". `command` is what starts
 * the server. `onstale(isStale)` is called whenever that changes.
 */
export function poll(tick, ms, command, onstale = () => {}) {
  const banner = create(el("div.banner", { role: "alert", hidden: true }));
  document.body.prepend(banner);
  let timer, running = null, again = false, answeredAt = new Date();

  function report(error) {
    const isLost = [0, 502, 504].includes(error?.status), isStale = Boolean(error);
    render(banner, isLost
      ? `The connection was lost at ${answeredAt.toLocaleTimeString()}, and the page shows what was known then. Is “${command}” still running? The page reconnects by itself.`
      : error?.message);
    if (banner.hidden !== isStale) return;
    banner.hidden = !isStale;
    document.body.classList.toggle("stale", isStale);
    onstale(isStale);
  }

  /** A busy server answers its health check, and a frozen one does not. */
  async function watch(attempt) {
    await new Promise((resolve) => setTimeout(resolve, SLOW));
    if (running !== attempt) return;
    await request("healthz", { timeout: FROZEN }).catch((error) => running === attempt && report(error));
    watch(attempt);
  }

  async function run() {
    if (running) return void (again = true);
    clearTimeout(timer);
    watch((running = {}));
    try {
      await tick();
      answeredAt = new Date();
      report(null);
    } catch (error) {
      if (!(error instanceof RequestError)) console.error(error);
      report(error);
    }
    running = null;
    if (again || !document.hidden) timer = setTimeout(run, again ? 0 : ms);
    again = false;
  }
  document.addEventListener("visibilitychange", () => document.hidden || run());
  run();
  return run;
}

// The server has put the token into a cookie. It should not stay in the address, to be bookmarked or shared.
const address = new URL(location);
if (address.searchParams.has("token")) {
  address.searchParams.delete("token");
  history.replaceState(null, "", address);
}
