// The view of the services: the problems, and below them a card for each service.

const FIRST_OPEN = 50;
const FIRST_ALERTS = 5;

// What is left of a service that has gone while someone was reading its card.
const goneService = (service) => ({
  service, severity: "notice", routers: 0, age: null, models: [], split: [], replicas: [], problems: [],
  notes: ["this service has no keys any more that you may read"],
  ...Object.fromEntries(Object.keys(SERVICE_FIGURES).map((field) => [field, null])),
});

// The newest status, the history for the plots, and the order of the cards.
class Fleet {
  problems = 0;
  #view = $("services-view");
  #services = null;
  #madeAt = 0;
  #figures = new Map();
  #showsAllAlerts = false;

  constructor() {
    $("service-filter").oninput = () => {
      place.set("service", $("service-filter").value);
      this.draw();
    };
    $("more-alerts").onclick = () => {
      this.#showsAllAlerts = !this.#showsAllAlerts;
      this.draw();
    };
    this.#view.onscroll = () => drawSoon(this.#updateChanges);
  }

  followPlace() {
    $("service-filter").value = place.fields.get("service") ?? "";
    this.draw();
  }

  // Null stands for no status at all, as before signing in.
  take(services, age = 0) {
    this.#services = services;
    this.#madeAt = Date.now() - 1000 * age;
    this.#figures = new Map((services ?? []).map((service) => {
      const figures = (this.#figures.get(service.service) ?? new Figures()).add(service, SERVICE_FIGURES);
      figures.replicas = new Map(service.replicas.map((replica) =>
        [replica.id, (figures.replicas.get(replica.id) ?? new Figures()).add(replica, REPLICA_FIGURES)]));
      return [service.service, figures];
    }));
    drawSoon(this.draw);
  }

  // The card that is being read, and how far down the screen it is: one with the focus, or the top one.
  get reading() {
    const cards = this.#cardsInSight();
    const card = cards.find((each) => each.contains(document.activeElement))
      ?? (this.#view.scrollTop > 0 ? cards.find((each) => each.offsetTop > this.#view.scrollTop - 1) ?? cards[0] : null);
    return card ? { service: card.key, top: card.getBoundingClientRect().top } : null;
  }

  draw = () => {
    const reading = (this.#services && place.takeOffset("services")) ?? this.reading;
    $("no-services").hidden = this.#services?.length !== 0;
    this.#drawAlerts(this.#services ?? []);
    this.#drawCards();
    this.#returnTo(reading);
    this.#updateChanges();
  };

  // Not every browser keeps a reader's place by itself when what is above it grows.
  #returnTo(reading) {
    const card = this.#cardOf(reading?.service);
    if (card) this.#view.scrollTop += card.getBoundingClientRect().top - reading.top;
  }

  #cardOf(service) {
    return [...$("services").children].find(({ key }) => key === service);
  }

  #cardsInSight() {
    const { top, bottom } = this.#view.getBoundingClientRect();
    const cards = [...$("services").children];
    const first = firstWhere(cards.length, (index) => cards[index].getBoundingClientRect().bottom > top);
    return cards.slice(first, firstWhere(cards.length, (index) => cards[index].getBoundingClientRect().top >= bottom));
  }

  #updateChanges = () => {
    if (place.view === "services") this.#cardsInSight().filter(({ open }) => open).forEach(updateChanges);
  };

  // Cards come the sickest first, and then stay in their places, however their services fare.
  #drawCards() {
    const wanted = filterOf($("service-filter"));
    const services = new Map((this.#services ?? []).map((each) => [each.service, each]));
    const read = new Set(this.#services ? this.#cardsInSight().map(({ key }) => key) : []);
    const names = [...new Set([...[...$("services").children].map(({ key }) => key), ...services.keys()])]
      .filter((name) => (services.has(name) || read.has(name)) && folded(name).includes(wanted));
    const lag = (Date.now() - this.#madeAt) / 1000;
    drawList($("services"), names.map((name) => [name, services.get(name) ?? goneService(name)]),
      (name) => newCard(names.indexOf(name) < FIRST_OPEN || services.get(name).severity === "sick", this.draw),
      (card, service) => drawCard(card, service, this.#figures.get(card.key) ?? new Figures().add(service, SERVICE_FIGURES), lag));
    $("service-bar").hidden = services.size < 2 && !wanted;
    setText($("service-matches"), wanted ? `${number(names.length)} of ${number(services.size)}` : "");
  }

  #drawAlerts(services) {
    const alerts = services.flatMap(({ service, problems, replicas }) => [
      ...problems.map((reason, index) => ({ service, id: index, name: service, state: "service", reason })),
      ...replicas.filter(({ severity }) => severity === "sick")
        .map((replica) => ({ ...replica, service, name: `${service} / ${replica.id}` })),
    ]);
    const replicas = services.reduce((sum, each) => sum + each.replicas.length, 0);
    const unseen = services.filter((each) => each.replicas.length && !each.routers).length;
    const verdict = alerts.length ? counted(alerts.length, "problem") : unseen ? "No known problem" : "No problems";
    this.problems = alerts.length;
    $("summary").hidden = services.length === 0;
    $("summary").dataset.severity = alerts.length ? "sick" : unseen || notice.isBehind ? "unknown" : "ok";
    setText($("verdict"), notice.isBehind ? "Health unknown" : verdict);
    setText($("replica-count"), `${counted(replicas, "replica")} in ${counted(services.length, "service")}`
      + (unseen ? `, ${number(unseen)} without routers’ reports` : ""));
    setText($("alert-count"), alerts.length ? number(alerts.length) : "");
    notice.drawTitle();

    const shown = this.#showsAllAlerts ? alerts : alerts.slice(0, FIRST_ALERTS);
    $("more-alerts").hidden = alerts.length <= FIRST_ALERTS;
    setText($("more-alerts"), this.#showsAllAlerts ? "Show fewer" : `Show all ${number(alerts.length)}`);
    drawList($("alerts"), shown.map((each) => [JSON.stringify([each.service, each.id]), each]), () => fromTemplate("alert"), ({ parts }, alert) => {
      for (const field of ["state", "name", "reason"]) setText(parts[field], printable(alert[field]));
      parts.name.onclick = () => this.#goTo(alert.service);
    });
  }

  #goTo(service) {
    if (!this.#cardOf(service)) {
      place.set("service", "");
      this.followPlace();
    }
    const card = this.#cardOf(service);
    if (!card) return;
    card.open = true;
    card.scrollIntoView();
    card.querySelector("summary").focus();
  }
}

const fleet = new Fleet();
