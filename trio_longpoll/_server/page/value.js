// The pane that shows one key's whole value, or its history.

// A browser takes seconds to lay out megabytes of text, so the reader has to ask for more.
const FIRST_CHARACTERS = 200_000;
const FIRST_ENTRIES = 10;

// How far down the screen a character of an element that `setJSON` has filled is.
function topOfCharacter(pane, offset) {
  for (const { firstChild: text } of pane.children) {
    if (offset < text.length) {
      const range = new Range();
      range.setStart(text, offset);
      range.setEnd(text, offset + 1);
      return range.getBoundingClientRect().top;
    }
    offset -= text.length;
  }
  return Infinity;
}

// Where the passage at an offset of one text is in another: at its nearest match, if it has one.
function offsetIn(text, old, offset) {
  for (const length of [400, 80, 16]) {
    const passage = old.slice(offset, offset + length);
    const found = [text.lastIndexOf(passage, offset), text.indexOf(passage, offset)].filter((at) => at >= 0);
    if (found.length) return found.sort((one, other) => Math.abs(one - offset) - Math.abs(other - offset))[0];
  }
  return null;
}

// Change a pane's text, and scroll it so that what was at its top stays there.
function setJSONInPlace(pane, text) {
  const [old, edge] = [pane.textContent, pane.getBoundingClientRect().top];
  const offset = firstWhere(pane.scrollTop && old.length, (at) => topOfCharacter(pane, at) >= edge);
  const top = topOfCharacter(pane, offset);
  setJSON(pane, text);
  const moved = offset > 0 && offset < old.length ? offsetIn(text, old, offset) : null;
  if (moved !== null) pane.scrollTop += topOfCharacter(pane, moved) - top;
}

// Which key is open, and what is shown of it.
class ValuePane {
  key = null;
  #limit = FIRST_CHARACTERS;
  #drawn = null;
  #history = null;

  constructor() {
    $("show-all").onclick = () => {
      this.#limit = Infinity;
      this.#drawn = null;
      $("detail-value").focus();
      this.draw();
    };
    $("show-history").onclick = () => this.#showHistory(!this.#history);
  }

  // Show a key from its start, or with null close the pane.
  open(key) {
    if (key === this.key) return;
    this.key = key;
    this.#limit = FIRST_CHARACTERS;
    this.#drawn = null;
    $("detail").hidden = key === null;
    $("detail-value").replaceChildren();
    $("detail-value").scrollTop = 0;
    this.#showHistory(key !== null && this.#history !== null);
  }

  focus() {
    (this.#history?.element ?? $("detail-value")).focus();
  }

  draw() {
    if (this.key === null) return;
    const update = state.updates.get(this.key);
    const isReadable = session.mayRead(this.key);
    const absence = !state.synced ? "" : isReadable ? "This key has been removed, or was never set." : "This token may not read this key.";
    setText($("detail-key"), printableName(this.key));
    setText($("detail-id"), update ? `Set at ${update.snapshotId}` : absence);
    this.#history?.update({ keys: [this.key] }, `${update?.snapshotId} ${isReadable}`);
    if (update === this.#drawn) return;
    this.#drawn = update;
    const text = update ? indented(update.json, this.#limit) : "";
    setJSONInPlace($("detail-value"), text.slice(0, this.#limit));
    if (update) $("detail-value").scrollTop += place.takeOffset("value") ?? 0;
    $("cut").hidden = text.length <= this.#limit;
    if ($("cut").hidden) return;
    const size = number(Math.round(new Blob([update.json]).size / 1000));
    setText($("cut-reason"), `This value has ${size} kB, and only its start is shown.`);
  }

  #showHistory(isShown) {
    this.#history?.element.remove();
    this.#history = isShown ? new HistoryList(FIRST_ENTRIES, this.key) : null;
    if (isShown) $("detail-value").after(Object.assign(this.#history.element, { tabIndex: 0 }));
    $("detail-value").hidden = $("show-history").ariaPressed = isShown;
    this.draw();
  }
}

const valuePane = new ValuePane();
