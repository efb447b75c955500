// Keeps the page current. It only ever adds a card at the end, or swaps a card's footer for one of the same height.

const SETTLING = 800; // ms in which a card that has just come into sight takes no click
const PATIENCE = 45_000; // ms, well above the time for which the server holds a poll
const RECENT = 10;

const main = document.querySelector("main");
const trouble = document.getElementById("trouble");
const settling = new WeakMap();
let turn = Promise.resolve();

const cards = () => [...document.querySelectorAll("article")];
const footerOf = (card) => card.querySelector("footer");
const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

// The server's own words for why it did not answer as asked.
class Refusal extends Error {
  constructor(status, text) {
    super(text);
    this.status = status;
  }
}

async function ask(url, options = {}) {
  const response = await fetch(url, { ...options, redirect: "manual", signal: AbortSignal.timeout(PATIENCE) });
  if (response.ok || response.status === 409) return response;
  if (response.type === "opaqueredirect") throw new Refusal(403, "You may be signed out. Load this page again.");
  const isOurs = response.headers.get("content-type")?.startsWith("text/plain") && response.status !== 500;
  throw isOurs ? new Refusal(response.status, await response.text()) : new Error("unreachable");
}

async function part(name, link, options) {
  const response = await ask(`${link}?part=${name}`, options);
  const template = document.createElement("template");
  template.innerHTML = await response.text();
  const piece = template.content.querySelector(":is(article, footer)[id]");
  showLocalTimes(piece);
  return piece;
}

// One at a time, so that an older footer never replaces a newer.
function inTurn(work) {
  const done = turn.then(work);
  turn = done.catch(() => {});
  return done;
}

function showLocalTimes(root) {
  for (const time of root.querySelectorAll("time")) {
    const moment = new Date(time.dateTime);
    const isToday = moment.toDateString() === new Date().toDateString();
    time.textContent = moment.toLocaleString([], { dateStyle: isToday ? undefined : "medium", timeStyle: "short" });
  }
}

function showButtons(card) {
  const isOff = settling.has(card) || "busy" in card.dataset;
  for (const button of card.querySelectorAll("button")) button.setAttribute("aria-disabled", isOff);
}

// A click that was meant for whatever stood here a moment ago must not decide anything.
function settle(card) {
  clearTimeout(settling.get(card));
  const timer = setTimeout(() => {
    settling.delete(card);
    showButtons(card);
  }, SETTLING);
  settling.set(card, timer);
  showButtons(card);
}

function swapFooter(card, fresh, { isOwnDoing }) {
  const old = footerOf(card);
  const [oldReason, freshReason] = [old, fresh].map((footer) => footer.querySelector("textarea"));
  const hadFocus = old.contains(document.activeElement);
  const height = old.getBoundingClientRect().height;
  if ("brief" in card.dataset) fresh.querySelector("details, form")?.remove();
  if (oldReason && freshReason && !isOwnDoing) freshReason.value = oldReason.value;
  if (height) fresh.style[isOwnDoing ? "minHeight" : "height"] = `${height}px`;
  old.replaceWith(fresh);
  if (hadFocus) fresh.focus({ preventScroll: true });
  settle(card);
}

async function refresh(card) {
  try {
    const fresh = await part("status", card.dataset.link);
    if (fresh.dataset.version !== footerOf(card).dataset.version) swapFooter(card, fresh, { isOwnDoing: false });
  } catch (error) {
    if (error.status !== 404) throw error;
    const gone = footerOf(card).cloneNode(false);
    Object.assign(gone.dataset, { state: "gone", version: "gone", final: "" });
    gone.textContent = error.message;
    swapFooter(card, gone, { isOwnDoing: false });
  }
}

async function add(id) {
  try {
    const card = await part("card", `${main.dataset.base}/${id}`);
    document.getElementById("requests").append(card);
    settle(card);
  } catch (error) {
    if (error.status !== 404) throw error;
  }
}

async function decide(card, body) {
  try {
    swapFooter(card, await part("status", card.dataset.link, { method: "POST", body }), { isOwnDoing: true });
  } catch (error) {
    const unknown = "The server did not answer, so your decision may not have arrived.";
    footerOf(card).querySelector(".problem").textContent = error instanceof Refusal ? error.message : unknown;
  }
}

// While nobody looks, what is over makes way for what is new.
function tidy() {
  const recent = document.getElementById("recent");
  if (!recent || !document.hidden) return;
  for (const card of document.querySelectorAll("#requests > article")) {
    const footer = footerOf(card);
    if (footer.dataset.state === "pending" || footer.querySelector("textarea")?.value) continue;
    footer.style.height = footer.style.minHeight = "";
    recent.prepend(card);
  }
  for (const card of [...recent.children].slice(RECENT)) card.remove();
}

function showCount(count) {
  const link = document.getElementById("count");
  document.title = count === "0" ? "Approvals" : `(${count}) Approvals`;
  if (link.dataset.count === count) return; // A screen reader would say it again.
  link.dataset.count = count;
  link.textContent = `${count} waiting`;
  document.getElementById("more").hidden = !count.endsWith("+");
}

// The server holds this request until something changes. A timer would be throttled in a background tab.
async function followTheList() {
  const seen = trouble.hidden ? main.dataset.version : "";
  const listing = await (await ask(`${main.dataset.changes}?seen=${seen}`)).json();
  for (const card of cards()) {
    const shown = footerOf(card).dataset;
    const version = listing.versions[card.dataset.id];
    const isStale = version ? version !== shown.version : !("final" in shown);
    if (isStale) await inTurn(() => refresh(card));
  }
  for (const id of listing.pending) {
    if (!document.getElementById(`request-${id}`)) await add(id);
  }
  tidy();
  showCount(listing.count);
  main.dataset.version = listing.version;
}

// It holds no connection, since a browser has only six for a host, and each link from a chat opens a tab.
async function followOneRequest() {
  const [card] = cards();
  await pause(1000);
  if (!document.hidden && !("final" in footerOf(card).dataset)) await inTurn(() => refresh(card));
}

async function keep(following) {
  for (;;) {
    try {
      await following();
      trouble.hidden = true;
    } catch (error) {
      trouble.textContent = error instanceof Refusal ? error.message : trouble.dataset.unreachable;
      trouble.hidden = false;
      if (main.dataset.changes) document.title = "Out of date: Approvals";
      await pause(2000);
    }
  }
}

document.addEventListener("submit", async (event) => {
  event.preventDefault();
  if (event.submitter?.getAttribute("aria-disabled") !== "false") return;
  const card = event.target.closest("article");
  const body = new URLSearchParams(new FormData(event.target));
  body.set("decision", event.submitter.value);
  card.dataset.busy = "";
  showButtons(card);
  await inTurn(() => decide(card, body));
  delete card.dataset.busy;
  showButtons(card);
});

document.addEventListener("click", (event) => {
  const footer = event.target.closest("summary")?.closest("footer");
  if (footer?.style.height) [footer.style.minHeight, footer.style.height] = [footer.style.height, ""];
});

document.getElementById("count")?.addEventListener("click", (event) => {
  event.preventDefault();
  const card = cards().find((each) => footerOf(each).dataset.state === "pending");
  card?.focus({ preventScroll: true });
  card?.scrollIntoView();
});

document.addEventListener("visibilitychange", () => {
  tidy();
  cards().forEach(settle);
});

showLocalTimes(document);
cards().forEach(settle);
if (main.dataset.changes) keep(followTheList);
else if (cards().length) keep(followOneRequest);
