// Putting the page together: signing in, keeping it supplied, and choosing the view.

const POLL_MS = 1000;
const STALE = "this server is cut off from its own source";
const VIEWS = ["services", "keys"];

function takeBatch(batch, isWhole) {
  state.take(batch, isWhole);
  setText($("snapshot"), batch.snapshot_id);
  if (batch.stale) notice.report("stream", "stale", STALE);
  else notice.clear("stream");
  drawSoon(keyList.draw);
}

// Owns the stream of keys, which starts anew whenever the server names others to watch.
class Watch {
  #query = null;
  #stream = new AbortController();

  set(token, { keys = [], prefixes = [] }) {
    const pairs = [...keys.map((key) => ["key", key]), ...prefixes.map((prefix) => ["prefix", prefix])];
    const query = new URLSearchParams(pairs).toString();
    if (query === this.#query) return;
    this.stop();
    this.#query = query;
    this.#stream = new AbortController();
    if (query) follow(token, query, this.#stream.signal, takeBatch, (why) => notice.report("stream", "lost", why));
    else takeBatch({ changed: new Map(), removed: [], snapshot_id: "" }, true);
  }

  stop() {
    this.#stream.abort();
  }
}

function takeStatus(status) {
  if (status.stale_seconds !== null) notice.report("status", "stale", STALE, status.stale_seconds);
  else notice.clear("status");
  fleet.take(status.services);
  const isLimited = document.body.classList.toggle("limited", !status.readable.includes(""));
  const readable = status.grant.map(printable).join(", ");
  setText($("scope"), isLimited ? `This token may read ${readable ? `only under ${readable}` : "no keys"}.` : "");
  if (!chosenView()) {
    history.replaceState(null, "", status.services.length ? "#services" : "#keys");
    showView();
  }
}

// Poll the status, which also says what this token may watch. Returns why the token was refused.
async function keepSupplied(token) {
  const watch = new Watch();
  let countsListeners = true;
  let answeredAt = Date.now();
  for (;; await sleep(POLL_MS)) {
    try {
      const status = await getJSON("v1/status", token);
      answeredAt = Date.now();
      watch.set(token, status.watch);
      takeStatus(status);
    } catch (error) {
      if (error instanceof Refused) {
        watch.stop();
        return error.message;
      }
      notice.report("status", "lost", reasonOf(error), (Date.now() - answeredAt) / 1000);
      continue;
    }
    try {
      if (countsListeners) setText($("listener-count"), number((await getJSON("v1/statistics", token)).listeners));
    } catch (error) {
      countsListeners = !(error instanceof Refused); // The next poll reports any other failure.
    }
    $("listeners").hidden = !countsListeners;
  }
}

const changeRate = new Series();
let countedAt = performance.now();

function drawChangeRate() {
  // A browser slows the timers of a hidden tab, so one tick can stand for many seconds.
  const rate = Math.round(state.changes / Math.max((performance.now() - countedAt) / 1000, 1));
  [state.changes, countedAt] = [0, performance.now()];
  const isLive = document.body.dataset.condition === "live";
  changeRate.add(isLive ? rate : null);
  drawPlot($("rate-plot"), changeRate);
  setText($("rate"), isLive ? number(rate) : "–");
  setText($("peak"), `peak ${number(changeRate.peak)}`);
}

const chosenView = () => VIEWS.find((view) => location.hash === `#${view}`);

// The other view keeps its layout, unseen, so that the reader's place in it is kept too.
function showView() {
  for (const view of VIEWS) {
    $(`${view}-view`).inert = view !== chosenView();
    $(`${view}-tab`).ariaCurrent = view === chosenView() ? "page" : null;
  }
  $(`${chosenView()}-view`)?.focus(); // So that the keyboard scrolls it.
}

// Storage is refused in some private windows; the token then lasts until a reload.
function stored(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null;
  }
}

function showSignIn(isShown) {
  $("sign-in").hidden = !isShown;
  $("views").hidden = $("tabs").hidden = isShown;
  notice.reset(isShown ? "refused" : "connecting");
}

async function connect(token) {
  showSignIn(false);
  const refusal = await keepSupplied(token);

  stored((storage) => storage.removeItem(root));
  state.clear();
  valuePane.open(null);
  keyList.draw();
  fleet.take(null);
  setText($("scope"), "");
  setText($("refusal"), token || !refusal.includes("Bearer") ? `Refused: ${refusal}.` : "");
  showSignIn(true);
  $("token").focus();
}

$("sign-in").onsubmit = (event) => {
  event.preventDefault();
  const token = $("token").value.trim();
  $("token").value = "";
  stored((storage) => storage.setItem(root, token));
  connect(token);
};
for (const place of document.querySelectorAll(".url")) setText(place, root.replace(/\/$/, ""));
addEventListener("hashchange", showView);
showView();
setInterval(() => {
  drawChangeRate();
  notice.draw();
}, 1000);
connect(stored((storage) => storage.getItem(root)));
