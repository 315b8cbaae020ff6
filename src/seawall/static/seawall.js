// A live copy of a Seawall map, over a WebSocket. See docs/http.md.
//
// Credit goes back only once the page's listeners have run, so a busy tab is a slow receiver and no queue grows in it.

const SILENCE = 45_000;
const FIRST_DELAY = 500;
const MAX_DELAY = 15_000;
const CLOSE_FOR_GOOD = 1008;
const COSTS_CREDIT = new Set(["put", "deleted", "reset", "synced", "loss"]);

export class LiveMap extends EventTarget {
  #url; #ticket; #credit;
  #copy = new Map();
  #aside = null; // the next copy, between `reset` and `synced`
  #position = null; // always that of #copy
  #changed = new Set();
  #state = "connecting";
  #error = null;
  #ready; #resolve; #reject;
  #link = null; // what belongs to one connection
  #failures = 0;
  #everOpened = false;
  #logged = null; // the last cause written to the console
  #timer;
  #tasks = new MessageChannel(); // unlike a timer, it is not held back in a hidden tab

  constructor(map, { url, ticket, name, credit = 256 } = {}) {
    super();
    const base = url ? new URL(url, globalThis.document?.baseURI ?? location.href) : new URL(".", import.meta.url);
    base.protocol = base.protocol.replace("ws", "http");
    base.pathname = `${base.pathname.replace(/\/$/, "")}/watch/${encodeURIComponent(map)}`;
    base.hash = "";
    if (name) base.searchParams.set("name", name);
    if (!Number.isInteger(credit) || credit < 1) throw new RangeError("credit must be a whole number, from 1");
    [this.#url, this.#ticket, this.#credit] = [base, ticket, credit];
    this.#ready = new Promise((resolve, reject) => ([this.#resolve, this.#reject] = [resolve, reject]));
    this.#ready.catch(() => {}); // a page may listen for `error` instead
    this.#tasks.port1.onmessage = () => this.#flush();
    this.#connect();
  }

  get ready() { return this.#ready; }
  get state() { return this.#state; }
  get error() { return this.#error; }
  get size() { return this.#copy.size; }
  get(key) { return this.#copy.get(key); }
  has(key) { return this.#copy.has(key); }
  keys() { return this.#copy.keys(); }
  values() { return this.#copy.values(); }
  entries() { return this.#copy.entries(); }
  [Symbol.iterator]() { return this.#copy.entries(); }

  close() {
    this.#drop();
    this.#tasks.port1.close();
    this.#reject(this.#error ?? failure("closed", "the map was closed before it was ready"));
    this.#become("closed");
  }

  async #connect() {
    const link = (this.#link = { url: new URL(this.#url), abort: new AbortController(), taken: 0, granted: 0 });
    this.#heard();
    try {
      const ticket = await (this.#renews ? (0, this.#ticket)() : this.#ticket);
      if (ticket) link.url.searchParams.set("ticket", ticket);
    } catch (error) {
      if (link === this.#link) this.#lost(failure("ticket", `no ticket could be had: ${error?.message ?? error}`));
      return;
    }
    if (link !== this.#link) return;
    if (this.#position) link.url.searchParams.set("since", this.#position);
    const url = new URL(link.url);
    url.protocol = url.protocol.replace("http", "ws");
    url.searchParams.set("credit", this.#credit);
    try {
      link.socket = new WebSocket(url);
    } catch (error) {
      return this.#lost(failure("invalid", `no WebSocket can be opened to ${url.origin}: ${error.name}`), true);
    }
    link.socket.onmessage = ({ data }) => this.#received(link, JSON.parse(data));
    link.socket.onclose = ({ code }) => this.#closed(link, code);
  }

  get #renews() {
    return typeof this.#ticket === "function";
  }

  #received(link, event) {
    this.#heard();
    if (COSTS_CREDIT.has(event.type) && link.taken++ === link.granted) this.#tasks.port2.postMessage(null);
    switch (event.type) {
      case "open":
        link.opened = performance.now();
        [this.#everOpened, this.#logged] = [true, null];
        if (event.position && this.#position) this.#current(link);
        break;
      case "reset":
        this.#aside = new Map();
        break;
      case "put":
      case "deleted":
        if (event.type === "put") (this.#aside ?? this.#copy).set(event.key, valueOf(event));
        else (this.#aside ?? this.#copy).delete(event.key);
        if (!this.#aside) {
          this.#changed.add(event.key);
          this.#position = event.position;
        }
        break;
      case "synced":
        if (this.#aside) for (const key of differences(this.#copy, this.#aside)) this.#changed.add(key);
        [this.#copy, this.#aside, this.#position] = [this.#aside ?? this.#copy, null, event.position];
        this.#resolve(this);
        this.#current(link);
        break;
      case "state":
        link.slow = event.state !== "live";
        if (this.#state !== "connecting" && event.state !== "gone") this.#current(link);
        break;
      case "error":
        link.error = failure(event.error, event.message);
    }
  }

  #current(link) {
    this.#error = null;
    this.#become(link.slow ? "slow" : "live");
  }

  #flush() {
    if (this.#changed.size) {
      const keys = [...this.#changed];
      this.#changed.clear();
      this.dispatchEvent(new CustomEvent("change", { detail: { keys } }));
    }
    const link = this.#link;
    if (link && link.taken > link.granted) {
      link.granted = link.taken;
      if (link.socket.readyState !== WebSocket.OPEN) return;
      link.socket.send(JSON.stringify({ taken: link.taken, window: this.#credit }));
    }
  }

  async #closed(link, code) {
    if (link.opened) {
      const error = link.error ?? failure("unavailable", "the connection was lost");
      // The next connection may carry a newer ticket, or newer cookies.
      const mayDiffer = this.#renews || (!this.#ticket && error.code === "denied");
      return this.#lost(error, code === CLOSE_FOR_GOOD && !mayDiffer);
    }
    const { status, error } = await whyRefused(link.url, link.abort.signal, !this.#everOpened);
    const passes = status < 400 || status >= 500 || status === 429 || (status === 401 && this.#renews);
    if (link === this.#link) this.#lost(error, !passes);
  }

  #heard() {
    clearTimeout(this.#timer);
    const silent = () => this.#lost(failure("unavailable", `nothing came for ${SILENCE / 1000} s`));
    this.#timer = setTimeout(silent, SILENCE);
  }

  #lost(error, forGood = false) {
    // One that is dropped as soon as it opens goes on backing off.
    if (performance.now() - this.#link.opened > MAX_DELAY) this.#failures = 0;
    this.#drop();
    this.#error = error;
    if (error.message !== this.#logged) {
      this.#logged = error.message;
      if (forGood) console.error(`Seawall: ${this.#url.pathname} is closed: ${error.message}`);
      else console.warn(`Seawall: ${this.#url.pathname} will try again: ${error.message}`);
    }
    if (forGood) {
      this.#flush();
      this.close();
    } else {
      const limit = Math.min(FIRST_DELAY * 2 ** this.#failures++, MAX_DELAY);
      this.#timer = setTimeout(() => this.#connect(), limit * (0.2 + 0.8 * Math.random()));
      this.#become("connecting");
    }
    this.dispatchEvent(new CustomEvent("error", { detail: error }));
  }

  #drop() {
    const link = this.#link;
    this.#link = this.#aside = null;
    clearTimeout(this.#timer);
    link?.abort.abort();
    if (link?.socket) {
      link.socket.onmessage = link.socket.onclose = null;
      link.socket.close();
    }
  }

  #become(state) {
    if (state === this.#state || this.#state === "closed") return;
    this.#state = state;
    this.dispatchEvent(new CustomEvent("state", { detail: { state } }));
  }
}

function valueOf(event) {
  if ("base64" in event) return Uint8Array.from(atob(event.base64), (letter) => letter.charCodeAt(0));
  return "text" in event ? event.text : event.value;
}

function* differences(before, after) {
  for (const key of before.keys()) if (!after.has(key)) yield key;
  for (const [key, value] of after) if (JSON.stringify(value) !== JSON.stringify(before.get(key))) yield key;
}

function failure(code, message) {
  return Object.assign(new Error(message), { code });
}

// A page is not told why a handshake failed, but the same URL gives the reason over HTTP.
async function whyRefused(url, signal, suspectOrigin) {
  // A handshake always has an Origin header, and a GET to the page's own origin has none, so this stands in for it.
  const headers = suspectOrigin && url.origin === location.origin ? { "Seawall-Origin": location.origin } : {};
  const ask = (credentials) => fetch(url, { credentials, headers, signal, cache: "no-store" });
  // A WebSocket sends cookies, which an application may need and a node on another origin does not allow.
  const response = await ask("include").catch(() => ask("same-origin")).catch(() => null);
  if (!response) {
    return { status: 0, error: failure("unavailable", `${url.origin} cannot be reached`) };
  }
  const { status } = response;
  if (response.ok) {
    const advice = "its server must support them, and a proxy must pass on the Upgrade and Connection headers";
    return { status, error: failure("unavailable", `${url.origin} answers, but not to a WebSocket: ${advice}`) };
  }
  const body = await response.json().catch(() => null);
  return { status, error: failure(body?.error ?? "refused", body?.message ?? `${url.origin} answered ${status}`) };
}
