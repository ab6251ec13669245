// Writing to the document. Other people's text reaches it only as text nodes, and a node that
// is still wanted is never replaced, since the reader's focus and selection would go with it.

const $ = (id) => document.getElementById(id);

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

// A copy of one of the document's templates. `parts` has its elements by their first class.
function fromTemplate(id) {
  const made = $(id).content.firstElementChild.cloneNode(true);
  made.parts = Object.fromEntries([...made.querySelectorAll("[class]")].map((part) => [part.classList[0], part]));
  return made;
}

function sharedLength(one, other) {
  let length = 0;
  while (length < one.length && one[length] === other[length]) length += 1;
  return length;
}

// The first index below `length` that passes a test which all later ones pass too; or `length`.
function firstWhere(length, test) {
  let [low, high] = [0, length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (test(middle)) high = middle;
    else low = middle + 1;
  }
  return low;
}

// Only the part that differs is rewritten, so a selection in the rest of the text survives.
function setText(parent, text) {
  const node = parent.firstChild ?? parent.appendChild(new Text());
  const old = node.data;
  if (old === text) return;
  const head = sharedLength(old, text);
  const room = Math.min(old.length, text.length) - head;
  let tail = 0;
  while (tail < room && old.at(-1 - tail) === text.at(-1 - tail)) tail += 1;
  node.replaceData(head, old.length - head - tail, text.slice(head, text.length - tail));
}

// Right-to-left strings get elements of their own, or they would reorder the JSON around them.
const RIGHT_TO_LEFT = /[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc\u{10800}-\u{10fff}\u{1e800}-\u{1efff}]/u;

function setJSON(parent, json) {
  const cuts = [0];
  for (let at = json.indexOf('"'), end; at >= 0; at = json.indexOf('"', end)) {
    end = endOfString(json, at);
    if (RIGHT_TO_LEFT.test(json.slice(at, end))) cuts.push(at + 1, end - 1);
  }
  const parts = cuts.map((cut, index) => json.slice(cut, cuts[index + 1]));
  drawList(parent, parts.entries(), (index) => element(index % 2 ? "bdi" : "span", ""), setText);
}

// Give `parent` one child for each [key, item], in order. Children are made by `make(key)`, kept
// for as long as their key is, and passed to `draw(child, item)` each time.
function drawList(parent, entries, make, draw) {
  const wanted = new Map(entries);
  const kept = new Map();
  for (const child of [...parent.children]) {
    if (wanted.has(child.key)) kept.set(child.key, child);
    else {
      if (child.contains(document.activeElement)) parent.closest("[tabindex]")?.focus({ preventScroll: true });
      child.remove();
    }
  }
  const children = [...wanted.keys()].map((key) => kept.get(key) ?? Object.assign(make(key), { key }));
  // Moving a node drops the focus and the selection in it, so the others move around that one.
  const held = children.find((child) => child.contains(getSelection().anchorNode) && !getSelection().isCollapsed)
    ?? children.find((child) => child.contains(document.activeElement));
  let next = parent.firstElementChild;
  for (const child of children) {
    if (child === next || child === held) next = child.nextElementSibling;
    else parent.insertBefore(child, next);
    draw(child, wanted.get(child.key));
  }
}

// A click counts only if the press and the release are on the same element, so nothing is redrawn
// while a button is down. A release can be missed, as under a context menu, hence the time limit.
const LONGEST_PRESS_MS = 3000;
const REDRAW_MS = 100;
const dueDrawings = new Set();
let pressedAt = -Infinity;

addEventListener("pointerdown", () => { pressedAt = performance.now(); }, true);
for (const type of ["pointerup", "pointercancel"]) addEventListener(type, () => { pressedAt = -Infinity; }, true);

// Call `draw` shortly, and once however often it is asked for.
function drawSoon(draw) {
  if (dueDrawings.has(draw)) return;
  dueDrawings.add(draw);
  setTimeout(() => {
    dueDrawings.delete(draw);
    if (performance.now() - pressedAt < LONGEST_PRESS_MS) drawSoon(draw);
    else draw();
  }, REDRAW_MS);
}
