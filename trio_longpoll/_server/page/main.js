// Putting the page together: signing in, keeping it supplied, and choosing the view.

const POLL_MS = 1000;

const whyStale = ({ stale_reason }) => `this server is cut off from its own source${stale_reason ? `: ${stale_reason}` : ""}`;

function takeBatch(batch, isWhole) {
  state.take(batch, isWhole);
  setText($("snapshot"), batch.snapshot_id);
  if (batch.stale) notice.report("stream", "stale", whyStale(batch), batch.stale_seconds);
  else notice.clear("stream");
  drawSoon(keyList.draw);
}

// The stream of keys, which starts anew whenever the server names others to watch.
class Watch {
  #query = null;
  #stream = new AbortController();

  set(names) {
    const query = queryOf(names);
    if (query === this.#query) return;
    this.stop();
    this.#query = query;
    this.#stream = new AbortController();
    if (query) follow(query, this.#stream.signal, takeBatch, (why) => notice.report("stream", "lost", why));
    else takeBatch({ changed: new Map(), removed: [], snapshot_id: "" }, true);
  }

  stop() {
    this.#stream.abort();
  }
}

function takeStatus(status) {
  if (status.stale_seconds !== null) notice.report("status", "stale", whyStale(status), status.stale_seconds);
  else notice.clear("status");
  Object.assign(session, { readable: status.readable, grant: status.grant });
  fleet.take(status.services, status.age);
  const isLimited = document.body.classList.toggle("limited", !session.mayReadUnder(""));
  const readable = status.grant.map(printableName).join(", ");
  setText($("scope"), isLimited ? `This token may read ${readable ? `only under ${readable}` : "no keys"}.` : "");
  if (!place.view) {
    place.view = status.services.length ? "services" : "keys";
    place.write();
    showPlace();
  }
}

// Poll the status, which also says what this token may watch. Returns why the token was refused.
async function keepSupplied() {
  const watch = new Watch();
  let countsListeners = true;
  let answeredAt = Date.now();
  const lose = (reason) => notice.report("status", "lost", reason, (Date.now() - answeredAt) / 1000);
  for (let pause; ; await sleep(pause)) {
    pause = POLL_MS;
    // A request may take longer and still be of use, but by then what is shown is not live.
    const overdue = setTimeout(lose, 2 * POLL_MS, "the server does not answer");
    try {
      const status = await getJSON("v1/status");
      answeredAt = Date.now();
      // Viewers share a status. Ask when the next is due, so that the two delays do not add up.
      pause -= (1000 * status.age) % POLL_MS;
      watch.set(status.watch);
      takeStatus(status);
      countsListeners &&= await countListeners();
      $("listeners").hidden = !countsListeners;
    } catch (error) {
      if (error instanceof Refused) {
        watch.stop();
        return error.message;
      }
      lose(reasonOf(error));
    } finally {
      clearTimeout(overdue);
    }
  }
}

// Returns whether this token may know that.
async function countListeners() {
  try {
    setText($("listener-count"), number((await getJSON("v1/statistics")).listeners));
    return true;
  } catch (error) {
    return !(error instanceof Refused); // The next poll reports any other failure.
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

// The other view keeps its layout, unseen, so that the reader's place in it is kept too.
function showPlace() {
  for (const view of VIEWS) {
    $(`${view}-view`).inert = view !== place.view;
    $(`${view}-tab`).ariaCurrent = view === place.view ? "page" : null;
  }
  $(`${place.view}-view`)?.focus(); // So that the keyboard scrolls it.
  fleet.followPlace();
  keyList.followPlace();
}

function showSignIn(isShown) {
  $("sign-in").hidden = !isShown;
  $("views").hidden = $("tabs").hidden = isShown;
  notice.reset(isShown ? "refused" : "connecting");
}

async function connect(token) {
  session.token = token;
  $("sign-out").hidden = !token;
  showSignIn(false);
  showPlace();
  const refusal = await keepSupplied();

  stored((storage) => storage.removeItem(root));
  $("sign-out").hidden = true;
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
$("sign-out").onclick = () => {
  stored((storage) => storage.removeItem(root));
  history.replaceState(null, "", location.pathname);
  location.reload();
};
for (const url of document.querySelectorAll(".url")) setText(url, serverURL);
addEventListener("hashchange", () => {
  place.read();
  showPlace();
});
addEventListener("pagehide", () => {
  place.saveOffsets({ services: fleet.reading, keys: $("keys").scrollTop, value: $("detail-value").scrollTop });
});
setInterval(() => {
  drawChangeRate();
  notice.draw();
  valuePane.draw();
}, 1000);
connect(stored((storage) => storage.getItem(root)));
