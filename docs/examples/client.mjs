// Follows every key under a prefix with an event stream. For Node.js 20 or later; `follow` also
// runs in a browser.
//
//     node client.mjs http://127.0.0.1:7411 routes/
//
// Set TRIO_LONGPOLL_TOKEN if the server needs one.

class Refused extends Error {}

/** Yields the state, a Map, after each batch. Reconnects until the server refuses it. */
export async function* follow(url, prefix, token) {
  const state = new Map();
  let cursor = null;
  let delay = 0.25;
  for (;;) {
    try {
      for await (const { name, id, data } of listen(url, prefix, token, cursor)) {
        if (name !== "message") continue;
        cursor = id ?? cursor;
        if (data === null) {
          delay = 0.25; // A heartbeat: this connection has proved healthy.
          continue;
        }
        const batch = JSON.parse(data);
        if (batch.complete.includes(prefix)) state.clear();
        for (const key of batch.removed) state.delete(key);
        for (const [key, update] of Object.entries(batch.changed)) state.set(key, update.value);
        yield state;
      }
    } catch (error) {
      if (error instanceof Refused) throw error;
      console.error(`${error.message}; trying again`);
    }
    await new Promise((wake) => setTimeout(wake, 1000 * delay * (0.5 + Math.random())));
    delay = Math.min(2 * delay, 8);
  }
}

/** Yields the events of one connection. EventSource would do, but cannot send a token. */
async function* listen(url, prefix, token, cursor) {
  const headers = { Accept: "text/event-stream" };
  if (token) headers.Authorization = `Bearer ${token}`;
  if (cursor) headers["Last-Event-ID"] = cursor;
  const connection = new AbortController();
  let silence = setTimeout(() => connection.abort(), 10_000);
  try {
    const target = `${url}/v1/listen?${new URLSearchParams({ prefix })}`;
    const response = await fetch(target, { headers, signal: connection.signal });
    if (!response.ok) {
      const problem = `${response.status} ${await response.text()}`;
      throw response.status < 500 ? new Refused(problem) : new Error(problem);
    }
    const patience = 3000 * Number(response.headers.get("Longpoll-Heartbeat") ?? 10);
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    let unfinished = "";
    for (let part; !(part = await reader.read()).done; ) {
      clearTimeout(silence);
      silence = setTimeout(() => connection.abort(), patience);
      const blocks = (unfinished + part.value).split("\n\n");
      unfinished = blocks.pop();
      for (const block of blocks) {
        const lines = block.split("\n");
        const field = (name) =>
          lines.find((line) => line.startsWith(`${name}: `))?.slice(name.length + 2) ?? null;
        yield { name: field("event") ?? "message", id: field("id"), data: field("data") };
      }
    }
  } finally {
    clearTimeout(silence);
    connection.abort();
  }
}

if (globalThis.process?.argv[1]?.endsWith("client.mjs")) {
  const [url, prefix = ""] = process.argv.slice(2);
  for await (const state of follow(url, prefix, process.env.TRIO_LONGPOLL_TOKEN)) {
    console.log(JSON.stringify(Object.fromEntries(state)));
  }
}
