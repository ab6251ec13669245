// Reading from the server: single requests, and the event stream of its keys.

const SILENT_HEARTBEATS = 3;
const REQUEST_MS = 10_000;
// The page is at the root of the routes, with or without a slash, wherever they are mounted.
const root = location.origin + location.pathname.replace(/\/?$/, "/");
const serverURL = root.slice(0, -1);

// The reader's token, and what the server last said that it may read.
const session = {
  token: null,
  readable: [""],
  grant: [],
  mayReadUnder: (prefix) => session.readable.some((each) => prefix.startsWith(each)),
  mayRead: (key) => session.mayReadUnder(key) || session.grant.includes(key),
};

const queryOf = ({ keys = [], prefixes = [] }) =>
  `${new URLSearchParams([...keys.map((key) => ["key", key]), ...prefixes.map((prefix) => ["prefix", prefix])])}`;
const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

// The server will not serve this caller, so there is no use in asking again.
class Refused extends Error {}

// Browsers word a failed connection in their own ways, none of which helps a reader.
function reasonOf(error) {
  if (error.name === "TimeoutError" || error.name === "AbortError") return "the server does not answer";
  return error instanceof TypeError ? "the server cannot be reached" : error.message;
}

async function request(path, headers, signal) {
  if (session.token) headers = { ...headers, authorization: `Bearer ${session.token}` };
  const response = await fetch(root + path, { headers, signal });
  if (response.ok) return response;
  const { detail = `the server answered ${response.status}` } = await response.json().catch(() => ({}));
  const { status } = response;
  throw Object.assign(status === 401 || status === 403 ? new Refused(detail) : new Error(detail), { status });
}

const getText = async (path) => (await request(path, {}, AbortSignal.timeout(REQUEST_MS))).text();
const getJSON = async (path) => JSON.parse(await getText(path));

// EventSource cannot send a token, so the stream is read here. Each batch is one "data" line.
async function* batches(query, stopped) {
  const connection = new AbortController();
  const abort = () => connection.abort();
  let silence = 30_000;
  let watchdog;
  const heard = () => {
    clearTimeout(watchdog);
    watchdog = setTimeout(abort, silence);
  };
  stopped.addEventListener("abort", abort, { signal: connection.signal });
  try {
    heard();
    const response = await request(`v1/listen?${query}`, { accept: "text/event-stream" }, connection.signal);
    silence = SILENT_HEARTBEATS * 1000 * (Number(response.headers.get("longpoll-heartbeat")) || 10);
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    let unfinished = "";
    for (let read; !(read = await reader.read()).done && !stopped.aborted; ) {
      heard();
      const lines = read.value.split("\n");
      lines[0] = unfinished + lines[0];
      unfinished = lines.pop();
      for (const line of lines) {
        if (line === "event: shutdown") return;
        if (line.startsWith(": unavailable: ")) throw new Error(line.slice(15));
        if (line.startsWith("data: ")) yield parseBatch(line.slice(6));
      }
    }
  } finally {
    clearTimeout(watchdog);
    abort();
  }
}

// Follow the keys and prefixes that `query` names, through restarts and outages, until `stopped`.
// `onBatch` is also told whether the batch replaces all that came before.
async function follow(query, stopped, onBatch, onLost) {
  let since = "";
  let ceiling = 500;
  while (!stopped.aborted) {
    let reason = "the server has closed the connection";
    try {
      for await (const batch of batches(`${query}&since=${encodeURIComponent(since)}`, stopped)) {
        onBatch(batch, !since || batch.reset);
        since = batch.snapshot_id;
        ceiling = 500;
      }
    } catch (error) {
      reason = reasonOf(error);
    }
    if (!stopped.aborted) onLost(reason);
    await sleep(ceiling * (0.25 + 0.75 * Math.random()));
    ceiling = Math.min(2 * ceiling, 5000);
  }
}
