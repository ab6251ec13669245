// The list of keys. Only the rows in sight exist, so its cost does not grow with the state. Rows
// come and go as it scrolls, so the focus stays on the list, and a cursor marks the current row.

const LINE_HEIGHT = 18; // These two are as in the style sheet.
const ROW_PADDING = 12;
const SPARE_ROWS = 10;
const PREVIEW_LENGTH = 200;
// Differences within this many characters of each other are seen together.
const NEAR = 4;

// Where a key is in a sorted array, or where it would go.
const placeOf = (keys, key) => firstWhere(keys.length, (index) => keys[index] >= key);
// How many columns a text takes at most. East Asian letters and emoji take two.
const widthOf = (text) => text.length + (text.match(/[\u1100-\ud7ff\uf900-\uffff]/g)?.length ?? 0);

// Where a key parts from the other sorted keys, from its end back: at most three places, well apart.
function forksOf(keys, index) {
  const [key, forks] = [keys[index], []];
  for (let [low, high] = [index, index + 1]; forks.length < 3; ) {
    const fork = Math.max(sharedLength(key, keys[low - 1] ?? ""), sharedLength(key, keys[high] ?? ""));
    if (fork <= NEAR) break;
    forks.unshift(fork);
    const stem = key.slice(0, fork - NEAR);
    [low, high] = [placeOf(keys, stem), placeOf(keys, `${stem}\uffff`)];
  }
  return forks;
}

// Cut a key down to `room` columns, keeping its start, its end and where it differs from the others.
function shortened(keys, index, room) {
  const text = printableName(keys[index]);
  if (widthOf(text) <= room) return text;
  const forks = forksOf(keys, index).map((fork) => printableName(keys[index].slice(0, fork)).length);
  const size = Math.floor((widthOf(text) > text.length ? room / 2 : room) / (forks.length + 2)) - 2;
  let [shown, end] = ["", 0];
  for (const middle of [0, ...forks, text.length]) {
    const start = Math.max(0, Math.min(middle - (size >> 1), text.length - size));
    shown += (start > end ? "…" : "") + text.slice(Math.max(start, end), (end = start + size));
  }
  return shown;
}

// Owns the keys that match the filter, the size of their rows, and the cursor.
class KeyList {
  #list = $("keys");
  #from = null; // The sorted keys from which `#matching` was made.
  #matching = [];
  #longest = 0;
  #room = 0;
  #rowHeight = LINE_HEIGHT + ROW_PADDING;
  #cursor = null;
  #rowsMade = 0;

  constructor() {
    this.#list.onscroll = () => this.#drawRows();
    this.#list.onkeydown = (event) => this.#onKey(event);
    this.#list.onfocus = () => {
      this.#cursor ??= this.#matching[Math.ceil(this.#list.scrollTop / this.#rowHeight)] ?? null;
      this.#drawRows();
    };
    $("filter").oninput = () => {
      place.set("filter", $("filter").value);
      this.#refilter();
    };
    $("filter").onkeydown = (event) => {
      if (event.key !== "ArrowDown" && event.key !== "Enter") return;
      event.preventDefault();
      this.#list.focus();
    };
    $("close").onclick = () => this.#close();
    $("keys-view").onkeydown = (event) => {
      if (event.key === "Escape" && event.target !== $("filter")) this.#close();
    };
    new ResizeObserver(() => drawSoon(this.draw)).observe(this.#list);
  }

  followPlace() {
    const [filter, key] = [place.fields.get("filter") ?? "", place.fields.get("key")];
    if (filter !== $("filter").value) {
      $("filter").value = filter;
      this.#refilter();
    }
    const closes = key === null && valuePane.key !== null;
    valuePane.open(key);
    this.#cursor = key ?? this.#cursor;
    this.draw();
    if (closes) this.#list.focus();
  }

  draw = () => {
    // The scroll offset is noted as a key, so that keys added above it do not move the rows.
    const rowsAbove = this.#list.scrollTop / this.#rowHeight;
    const topKey = rowsAbove > 0 ? this.#matching[Math.floor(rowsAbove)] : undefined;
    if (this.#from !== state.sorted) this.#match();
    this.#drawSummary();
    this.#fitRows();
    if (topKey !== undefined) {
      const top = (placeOf(this.#matching, topKey) + (rowsAbove % 1)) * this.#rowHeight;
      if (Math.abs(top - this.#list.scrollTop) >= 1) this.#list.scrollTop = top;
    }
    if (state.synced && this.#room) this.#list.scrollTop += place.takeOffset("keys") ?? 0;
    this.#drawRows();
    valuePane.draw();
  };

  #refilter() {
    this.#from = this.#cursor = null;
    this.#list.scrollTop = 0;
    this.draw();
  }

  #match() {
    const wanted = filterOf($("filter"));
    this.#from = state.sorted;
    this.#matching = wanted ? this.#from.filter((key) => folded(key).includes(wanted)) : this.#from;
    this.#longest = this.#matching.reduce((most, key) => Math.max(most, widthOf(key)), 0);
  }

  #drawSummary() {
    const [total, matches] = [state.updates.size, this.#matching.length];
    setText($("key-count"), state.synced ? number(total) : "");
    setText($("matches"), filterOf($("filter")) ? `${number(matches)} of ${number(total)}` : "");
    $("no-keys").hidden = !state.synced || total > 0;
    $("no-match").hidden = total === 0 || matches > 0;
    this.#list.hidden = matches === 0;
  }

  // Rows are all of one height, so that an offset gives a row. They get as many lines as the
  // longest key needs, up to a few, and in a narrow list the value goes below the key.
  #fitRows() {
    const rows = $("rows");
    const columns = Math.floor((this.#list.clientWidth - 32) / ($("ruler").offsetWidth / 100));
    if (columns > 0 && columns < Infinity) {
      const stacked = columns < 60;
      const keyColumns = stacked ? columns : Math.min(Math.max(this.#longest, 24), Math.floor(0.7 * columns));
      const lines = Math.max(1, Math.min(Math.ceil(this.#longest / keyColumns), stacked ? 3 : 2));
      this.#room = lines * keyColumns;
      this.#rowHeight = (lines + stacked) * LINE_HEIGHT + ROW_PADDING;
      rows.style.setProperty("--columns", stacked ? "100%" : `${keyColumns + 0.5}ch minmax(0, 1fr)`);
    }
    rows.style.setProperty("--row-height", `${this.#rowHeight}px`);
    rows.style.height = `${this.#matching.length * this.#rowHeight}px`;
  }

  #drawRows() {
    const inSight = Math.ceil(innerHeight / this.#rowHeight) + 2 * SPARE_ROWS;
    const top = Math.floor(this.#list.scrollTop / this.#rowHeight) - SPARE_ROWS;
    const first = Math.max(0, Math.min(top, this.#matching.length - inSight));
    const entries = this.#matching.slice(first, first + inSight).map((key, index) => [key, first + index]);
    $("rows").style.paddingTop = `${first * this.#rowHeight}px`;
    this.#list.removeAttribute("aria-activedescendant");
    drawList($("rows"), entries, (key) => this.#newRow(key), (row, index) => this.#drawRow(row, index));
  }

  #newRow(key) {
    const row = Object.assign(fromTemplate("row"), { id: `row-${(this.#rowsMade += 1)}` });
    row.onclick = () => {
      // A drag that selects a row's text ends in a click too.
      if (!getSelection().isCollapsed && row.contains(getSelection().anchorNode)) return;
      this.#cursor = key;
      this.#open(false);
    };
    return row;
  }

  #drawRow(row, index) {
    setText(row.parts.key, shortened(this.#matching, index, this.#room || Infinity));
    Object.assign(row, {
      ariaSelected: row.key === valuePane.key, ariaPosInSet: index + 1, ariaSetSize: this.#matching.length,
    });
    if (row.classList.toggle("cursor", row.key === this.#cursor)) {
      this.#list.setAttribute("aria-activedescendant", row.id);
    }
    const update = state.updates.get(row.key);
    if (!update || row.update === update) return; // A removed key's row goes with the next `draw`.
    row.update = update;
    const more = update.json.length > PREVIEW_LENGTH ? "…" : "";
    setJSON(row.parts.value, printable(update.json.slice(0, PREVIEW_LENGTH)) + more);
    if (performance.now() - update.changedAt < 500 && !matchMedia("(prefers-reduced-motion)").matches) {
      row.animate({ background: ["#f5b94240", "transparent"] }, 1000);
    }
  }

  #onKey(event) {
    if (event.altKey || event.metaKey) return;
    const page = Math.max(1, Math.floor(this.#list.clientHeight / this.#rowHeight) - 1);
    const steps = { ArrowUp: -1, ArrowDown: 1, PageUp: -page, PageDown: page, Home: -Infinity, End: Infinity };
    if (event.key in steps) this.#moveCursor(steps[event.key]);
    else if (event.key === "Enter" || event.key === " ") this.#open(true);
    else return;
    event.preventDefault();
  }

  #moveCursor(step) {
    const [list, height] = [this.#list, this.#rowHeight];
    let index = placeOf(this.#matching, this.#cursor ?? "");
    // If the cursor's key has been removed, the next key is in its place, one step down already.
    if (step > 0 && this.#matching[index] !== this.#cursor) index -= 1;
    index = Math.max(0, Math.min(index + step, this.#matching.length - 1));
    this.#cursor = this.#matching[index] ?? null;
    list.scrollTop = Math.min(index * height, Math.max(list.scrollTop, (index + 1) * height - list.clientHeight));
    if (valuePane.key !== null) this.#show(this.#cursor);
    this.#drawRows();
  }

  // Opening the pane is a step that Back undoes, since on a phone it covers the list.
  #show(key) {
    place.set("key", key, valuePane.key === null && key !== null);
    valuePane.open(key);
  }

  #open(takeFocus) {
    this.#show(this.#cursor);
    this.draw();
    // On a phone the pane covers the list, which can then no longer hold the focus.
    if (takeFocus || getComputedStyle(this.#list).visibility === "hidden") valuePane.focus();
  }

  #close() {
    this.#show(null);
    this.draw();
    this.#list.focus();
  }
}

const keyList = new KeyList();
