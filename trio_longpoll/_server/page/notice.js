// Whether what is shown is current; and if not, why, since when, and what to do.

const CONDITIONS = {
  connecting: { label: "Connecting" },
  live: { label: "Live" },
  refused: { label: "No access" },
  lost: { label: "Reconnecting", advice: "The page keeps trying. If this lasts, check the server and its log." },
  stale: { label: "Stale", advice: "Check that source, or open another server's page." },
};

// Owns what the two connections, the stream and the status poll, last said of themselves.
class Notice {
  #troubles = new Map(); // By who reported it: { kind, reason }.
  #since = null; // By the wall clock, which unlike the page's own runs while a laptop sleeps.
  #otherwise = "connecting";

  reset(kind) {
    this.#troubles.clear();
    this.#since = null;
    this.#otherwise = kind;
    this.draw();
  }

  // `age` is for how many seconds it has been so already, if that is known.
  report(reporter, kind, reason, age = 0) {
    this.#troubles.set(reporter, { kind, reason });
    this.#since = Math.min(this.#since ?? Infinity, Date.now() - 1000 * age);
    this.draw();
  }

  clear(reporter) {
    this.#troubles.delete(reporter);
    if (this.#troubles.size === 0) this.#since = null;
    this.draw();
  }

  get isBehind() {
    return this.#troubles.size > 0;
  }

  // A tab in the background shows only this.
  drawTitle() {
    const news = this.isBehind || this.#otherwise === "refused" ? $("status").textContent : fleet.problems;
    document.title = `${news ? `(${news}) ` : ""}trio-longpoll`;
  }

  draw() {
    const troubles = [...this.#troubles.values()];
    const trouble = troubles.find(({ kind }) => kind === "lost") ?? troubles.at(-1);
    const kind = trouble?.kind ?? (state.synced ? "live" : this.#otherwise);
    setText($("status"), CONDITIONS[kind].label);
    if (trouble || document.body.dataset.condition !== kind) drawSoon(fleet.draw);
    document.body.dataset.condition = kind;
    this.drawTitle();
    $("notice").hidden = !trouble;
    if (!trouble) return;
    const age = duration((Date.now() - this.#since) / 1000);
    setText($("notice-age"), state.synced ? `Not updated for ${age}:` : `No data after ${age}:`);
    setText($("notice-reason"), `${printable(trouble.reason)}. ${CONDITIONS[kind].advice}`);
  }
}

const notice = new Notice();
