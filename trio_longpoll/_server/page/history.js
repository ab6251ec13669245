// Entries of the history: who changed what, when and why, and the command that undoes it.

const CONTEXT_LINES = 2;
const MOST_LINES = 400;
// To match up more pairs of lines than this would take too long, so they all count as changed.
const MOST_PAIRS = 4_000_000;

// Both lists of lines as one, each line marked "-", "+" or " ", with as few changes as can be.
function merged(before, after) {
  const head = sharedLength(before, after);
  const tail = sharedLength(before.slice(head).reverse(), after.slice(head).reverse());
  const [gone, come] = [before, after].map((lines) => lines.slice(head, lines.length - tail));
  // common[i][j] is how many lines gone.slice(i) and come.slice(j) can have in common.
  const common = [];
  for (let i = gone.length - 1; i >= 0 && gone.length * come.length <= MOST_PAIRS; i -= 1) {
    const [row, below] = [(common[i] = new Uint16Array(come.length + 1)), common[i + 1] ?? []];
    for (let j = come.length - 1; j >= 0; j -= 1) {
      row[j] = gone[i] === come[j] ? 1 + (below[j + 1] ?? 0) : Math.max(below[j] ?? 0, row[j + 1]);
    }
  }
  const lines = before.slice(0, head).map((line) => [" ", line]);
  for (let i = 0, j = 0; i < gone.length || j < come.length; ) {
    const isBetterGone = i < gone.length && (common[i + 1]?.[j] ?? 0) >= (common[i]?.[j + 1] ?? 0);
    const mark = gone[i] === come[j] ? " " : isBetterGone ? "-" : "+";
    lines.push([mark, mark === "+" ? come[j] : gone[i]]);
    if (mark !== "+") i += 1;
    if (mark !== "-") j += 1;
  }
  return lines.concat(before.slice(before.length - tail).map((line) => [" ", line]));
}

// The lines in which two values differ, and a few around them. An absent value is undefined.
function differences(old, now) {
  const lines = merged(...[old, now].map((json) => (json ? indented(json, Infinity).split("\n") : [])));
  const isShown = (index) => lines.slice(Math.max(0, index - CONTEXT_LINES), index + CONTEXT_LINES + 1).some(([mark]) => mark !== " ");
  const shown = lines.flatMap((line, index) => (isShown(index) ? [line] : index && !isShown(index - 1) ? [] : [[" ", "…"]]));
  const rest = `… and ${counted(shown.length - MOST_LINES, "more line")}; trio-longpoll history shows them all`;
  return shown.length > MOST_LINES ? [...shown.slice(0, MOST_LINES), [" ", rest]] : shown;
}

function whyNoUndo({ erased, partial }) {
  if (Object.keys(erased).length) return `No undo: ${Object.values(erased)[0]}.`;
  return partial ? "It also changed other keys: see trio-longpoll history." : "No undo: it has been changed again since.";
}

// The newest entries for some keys, drawn into a copy of the template "history".
class HistoryList {
  element = fromTemplate("history");
  #limit;
  #key;
  #loaded = null;
  #page = { entries: [] };
  #isLoading = false;

  // With a `key` it shows how that key's value changed, and offers older entries.
  constructor(limit, key = null) {
    [this.#limit, this.#key] = [limit, key];
    this.element.parts.older.onclick = () => {
      this.#limit += limit;
      this.element.focus(); // The button may go.
    };
    setText(this.element.parts.url, serverURL);
  }

  // Call this often. It asks the server only if the names, or their `version`, are new.
  async update(names, version) {
    const path = `v1/history?${queryOf(names)}&limit=${this.#limit}`;
    for (const when of this.element.querySelectorAll("time")) drawTime(when);
    if (this.#isLoading || this.#loaded === path + version) return;
    this.#isLoading = true;
    try {
      this.#page = parseHistory(await getText(path));
      this.#draw();
      this.#loaded = path + version;
    } catch (error) {
      const isOff = error.status === 404;
      // A refusal stands. Anything else may pass, so the entries stay and it is asked again.
      if (error.status < 500) [this.#page, this.#loaded] = [{ entries: [] }, path + version];
      this.#draw(isOff ? error.message : `The history cannot be read: ${reasonOf(error)}.`);
      this.element.hidden = isOff && this.#key === null;
    }
    await sleep(1000);
    this.#isLoading = false;
  }

  #draw(trouble = "") {
    const { entries, more, cut } = this.#page;
    const { parts } = this.element;
    const isFull = this.#key !== null;
    const ending = cut ? "Older entries have been dropped." : entries.length ? "" : "No entries. Keys under leases have none.";
    this.element.hidden = !isFull && entries.length === 0 && !trouble;
    parts.older.hidden = !(isFull && more);
    parts.hint.hidden = !entries.some(({ undo }) => undo);
    setText(parts.ending, printable(trouble) || (isFull && !more ? ending : ""));
    drawList(parts.entries, entries.map((entry) => [entry.id, entry]), () => fromTemplate("entry"), (row, entry) => this.#drawEntry(row, entry));
  }

  #drawEntry({ parts }, entry) {
    parts.when.dateTime = entry.time;
    parts.when.title = `${new Date(entry.time).toLocaleString()}, ${entry.id}`;
    drawTime(parts.when);
    setText(parts.author, printableName(entry.author ?? "anonymous"));
    for (const field of ["summary", "message", "undo"]) setText(parts[field], printable(entry[field] ?? ""));
    setText(parts.remark, entry.undo ? "Undo:" : printable(whyNoUndo(entry)));
    const [old, now] = [entry.old.get(this.#key), entry.new.get(this.#key)];
    if (parts.lines.made === `${old}\n${now}`) return; // Comparing long values takes a while.
    parts.lines.made = `${old}\n${now}`;
    drawList(parts.lines, differences(old, now).entries(), () => element("div", ""), (line, [mark, text]) => {
      line.dataset.mark = mark;
      setJSON(line, `${mark} ${text}`);
    });
  }
}

function drawTime(when) {
  setText(when, `${duration(Math.max(0, Date.now() - Date.parse(when.dateTime)) / 1000)} ago`);
}
