// The reader's place, kept so that it outlasts a reload and follows Back and Forward. The URL has
// the view, the filters and the open key, as in #keys?filter=flags&key=flags/shop.

const VIEWS = ["services", "keys"];

// Storage is refused in some private windows; what is in it then lasts until a reload.
function stored(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null;
  }
}

class Place {
  view;
  fields;
  #offsets = stored((storage) => JSON.parse(storage.getItem(location.href))) ?? {};

  constructor() {
    this.read();
  }

  read() {
    const [view, query] = location.hash.slice(1).split("?");
    this.view = VIEWS.find((each) => each === view);
    this.fields = new URLSearchParams(query);
    this.#linkTabs();
  }

  // With `isStep`, Back undoes the change.
  set(field, value, isStep = false) {
    if (isStep) this.write();
    if (value) this.fields.set(field, value);
    else this.fields.delete(field);
    this.#linkTabs();
    if (isStep) history.pushState(null, "", this.#hashOf(this.view));
    else drawSoon(this.write); // Some browsers limit how often the URL may change.
  }

  write = () => history.replaceState(null, "", this.#hashOf(this.view));

  saveOffsets(offsets) {
    stored((storage) => storage.setItem(location.href, JSON.stringify(offsets)));
  }

  // How far something was scrolled before the reload. It is given only once.
  takeOffset(name) {
    const offset = this.#offsets[name];
    delete this.#offsets[name];
    return offset;
  }

  #hashOf(view) {
    return `#${view ?? ""}${`${this.fields}` && `?${this.fields}`}`;
  }

  #linkTabs() {
    for (const view of VIEWS) $(`${view}-tab`).href = this.#hashOf(view);
  }
}

const place = new Place();
