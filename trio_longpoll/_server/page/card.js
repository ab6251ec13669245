// One service's card: what its callers get, its latest changes, and its replicas. The server decides
// what is sick and why; nothing here judges.

const FIRST_REPLICAS = 12;
const LAST_CHANGES = 3;
const CHANGES_MS = 10_000;
const VERSION_COLOURS = 5; // As in the style sheet.

// The fields that are plotted, and how each is written.
const SERVICE_FIGURES = { calls: rate, failures: rate, shed: rate, queued: number, in_flight: number };
const REPLICA_FIGURES = { calls: rate, error_rate: percent, latency: time };

// The last minute of the figures of one service or replica.
class Figures {
  series = {};
  replicas = new Map(); // For a service: each replica's Figures, by id.

  add(status, fields) {
    for (const field of Object.keys(fields)) (this.series[field] ??= new Series()).add(status[field]);
    return this;
  }
}

// Nothing for calls that are current. Routers count ages up to a minute.
const lastCall = (age) => (age >= 60 ? "last call over a minute ago" : age >= 5 ? `last call ${age} s ago` : "");

function newCard(isOpen, redraw) {
  const card = Object.assign(fromTemplate("service"), { open: isOpen, ontoggle: redraw, changes: new HistoryList(LAST_CHANGES) });
  card.parts.table.before(card.changes.element);
  card.parts.more.onclick = () => {
    card.showsAll = !card.showsAll;
    redraw();
  };
  return card;
}

// `lag` is the age of the status itself, in seconds.
function drawCard(card, service, figures, lag) {
  const { parts } = card;
  const { replicas, routers, problems } = service;
  const sick = replicas.filter(({ severity }) => severity === "sick").length;
  card.dataset.severity = service.severity;
  card.classList.toggle("unreported", routers === 0);
  setText(parts.name, printableName(service.service));
  setText(parts.counts, counted(replicas.length, "replica") + (routers ? `, ${counted(routers, "router")}` : ""));
  setText(parts.sick, [problems.length && counted(problems.length, "problem"), sick && `${number(sick)} sick`].filter(Boolean).join(", "));
  setText(parts.age, service.age !== null ? `as of ${duration(Math.ceil(service.age + lag))} ago` : routers ? "idle" : "");
  if (!card.open) return;

  for (const [field, format] of Object.entries(SERVICE_FIGURES)) {
    drawFigure(parts[field], service[field], format, figures.series[field]);
  }
  for (const kind of ["problems", "notes"]) {
    drawList(parts[kind], service[kind].entries(), () => element("li", ""), (line, text) => setText(line, printable(text)));
  }
  parts.callers.hidden = service.models.length === 0;
  drawList(parts.models, service.models.map((each) => [each.model, each]), () => fromTemplate("model"),
    (row, calls) => drawModel(row, calls, service.models.length > 1 ? "other calls" : "all calls"));
  drawSplit(parts, service.split);

  const first = Math.max(FIRST_REPLICAS, Math.min(sick, 4 * FIRST_REPLICAS));
  const shown = card.showsAll ? replicas : replicas.slice(0, first);
  // A column's plots share one scale, so that the odd replica stands out from the others.
  const topOf = (field) => shown.reduce((top, { id }) => Math.max(top, figures.replicas.get(id).series[field].peak), 0);
  const tops = { calls: topOf("calls"), error_rate: Math.max(0.1, topOf("error_rate")), latency: topOf("latency") };
  drawList(parts.replicas, shown.map((each) => [each.id, each]), () => fromTemplate("replica"),
    (row, replica) => drawReplica(row, replica, figures.replicas.get(replica.id), tops));
  parts.table.hidden = replicas.length === 0;
  parts.more.hidden = replicas.length <= first;
  setText(parts.more, card.showsAll ? "Show fewer" : `Show all ${counted(replicas.length, "replica")}`);
}

// A change of the settings shows at once. One of a record, which is rarer, shows a little later.
function updateChanges(card) {
  const [key, prefix] = [`_services/${card.key}`, `replicas/${card.key}/`];
  const names = { keys: [key].filter(session.mayRead), prefixes: [prefix].filter(session.mayReadUnder) };
  if (queryOf(names)) card.changes.update(names, `${state.updates.get(key)?.snapshotId} ${Math.floor(Date.now() / CHANGES_MS)}`);
  else card.changes.element.hidden = true;
}

function drawModel(row, calls, unnamed) {
  const { parts } = row;
  const { recent, failed, shed, gave_up } = calls;
  row.dataset.severity = calls.problem ? "sick" : "ok";
  setText(parts.id, printableName(calls.model) || unnamed);
  setText(parts.basis, [recent && `of the last ${counted(recent, "call")}`, lastCall(calls.age)].filter(Boolean).join("; "));
  setText(parts.calls, rate(calls.calls));
  for (const [field, count] of Object.entries({ answered: Math.max(0, recent - failed - shed - gave_up), failed, shed, gave_up })) {
    setText(parts[field], recent ? percent(count / recent) : "–");
    parts[field].classList.toggle("zero", !count);
  }
  setText(parts.waiting, number(calls.waiting) + (calls.waited ? ` (${duration(calls.waited).replace(" ", "\xa0")})` : ""));
}

function drawFigure(cell, value, format, series, top) {
  setText(cell.querySelector("b"), value === null ? "–" : format(value));
  cell.classList.toggle("zero", !value);
  drawPlot(cell.querySelector(".plot"), series, top);
}

function drawSplit(parts, split) {
  const entries = split.map((share, index) => [share.version, { ...share, colour: index % VERSION_COLOURS }]);
  parts.split.hidden = split.length === 0;
  parts.shares.hidden = split.every(({ real }) => real === null);
  drawList(parts.shares, entries, () => element("i", ""), (bar, { real, colour }) => {
    bar.dataset.colour = colour;
    bar.style.width = `${100 * real}%`;
  });
  drawList(parts.versions, entries, () => fromTemplate("version"), (label, share) => {
    label.dataset.colour = share.colour;
    setText(label.parts.label, printableName(share.version) || "no version");
    setText(label.parts.real, share.real === null ? "" : percent(share.real));
    const wanted = share.wanted === null ? "" : `set to ${percent(share.wanted)}, `;
    setText(label.parts.wanted, wanted + counted(share.replicas, "replica"));
  });
}

function drawReplica(row, replica, figures, tops) {
  const { parts } = row;
  row.dataset.severity = replica.severity;
  for (const field of ["id", "address", "version", "state"]) setText(parts[field], printableName(replica[field] ?? ""));
  setText(parts.reason, printable(replica.reason) || lastCall(replica.age));
  setText(parts.place, printable([replica.zone, replica.node].filter(Boolean).join(" / ")));
  setText(parts.in_flight, replica.in_flight === null ? "–" : number(replica.in_flight));
  setText(parts.capacity, replica.capacity === null ? "" : ` of ${number(replica.capacity)}`);
  for (const [field, format] of Object.entries(REPLICA_FIGURES)) {
    drawFigure(parts[field], replica[field], format, figures.series[field], tops[field]);
  }
}
