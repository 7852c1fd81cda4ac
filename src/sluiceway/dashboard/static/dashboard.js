// Refreshes a live page in place, and keeps a form from being sent twice.
// Every page and action also works without this script.

const REFRESH_MS = 2000;
const TIMEOUT_MS = 15000;
const CONTROLS = "a, button, summary";

const main = document.querySelector("main");
const offline = document.getElementById("offline");
const paused = document.getElementById("paused");
let isPressing = false;

// Replacing the page now would lose a selection or an opened text.
function isBeingRead() {
  return !getSelection().isCollapsed || main.querySelector("details[open]") !== null;
}

function identity(control) {
  return control.getAttribute("href") ?? control.form?.getAttribute("action");
}

function replaceContent(fresh) {
  const focused = main.contains(document.activeElement) && identity(document.activeElement);
  const scrolls = [...main.querySelectorAll(".scroll")].map((each) => each.scrollLeft);
  main.replaceChildren(...main.querySelectorAll(":scope > [role=status]"), ...fresh.childNodes);
  main.toggleAttribute("data-live", fresh.hasAttribute("data-live"));
  main.querySelectorAll(".scroll").forEach((each, index) => (each.scrollLeft = scrolls[index]));
  const same = [...main.querySelectorAll(CONTROLS)].find((each) => identity(each) === focused);
  if (focused) same?.focus({ preventScroll: true });
}

async function refresh() {
  const signal = AbortSignal.timeout(TIMEOUT_MS);
  const response = await fetch(location.href, { signal, headers: { "X-Refresh": "1" } });
  if (response.redirected) return location.reload(); // The session has ended.
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const fresh = page.querySelector("main[data-dashboard]");
  if (!fresh) throw new Error("A proxy answered in the dashboard's place");
  document.title = page.title;
  if (!isPressing && !isBeingRead()) replaceContent(fresh); // A press would lose its click.
}

// Wait for the next refresh. A tab that comes back into view is refreshed at once.
function nextTurn() {
  return new Promise((resolve) => {
    setTimeout(resolve, REFRESH_MS);
    document.onvisibilitychange = resolve;
  });
}

async function keepLive() {
  while (main.hasAttribute("data-live")) {
    await nextTurn();
    if (document.hidden) continue;
    const isFresh = await refresh().then(() => true, () => false);
    offline.hidden = isFresh;
    paused.hidden = !isFresh || !isBeingRead();
    main.classList.toggle("stale", !isFresh);
    main.classList.toggle("paused", !paused.hidden);
  }
}

// The server acts once on a form that arrives twice, but only its first answer can show a secret.
function sendFormsOnce() {
  const sent = new Set();
  addEventListener("submit", (event) => {
    if (event.target.method !== "post") return;
    if (sent.has(event.target)) return event.preventDefault();
    sent.add(event.target);
    setTimeout(() => sent.delete(event.target), TIMEOUT_MS); // The visitor may have stopped it.
  });
  addEventListener("pageshow", () => sent.clear());
  // A double click's second half may land on the next page, where Pause has become Resume.
  addEventListener("click", (event) => {
    if (event.detail > 1 && event.target.closest("[method=post] button")) event.preventDefault();
  });
}

// Browsers give the clipboard only to pages on HTTPS or localhost. Elsewhere a click selects.
function offerCopying() {
  for (const button of document.querySelectorAll("[data-copy]")) {
    button.hidden = !navigator.clipboard;
    button.onclick = async () => {
      await navigator.clipboard.writeText(document.getElementById(button.dataset.copy).textContent);
      button.textContent = "Copied";
    };
  }
}

// When one tab has signed out, the others stop showing what they have.
function signOutTogether() {
  const tabs = new BroadcastChannel("signed out");
  if (location.search === "?signed_out=yes") tabs.postMessage("");
  else if (location.pathname !== "/login") tabs.onmessage = () => location.reload();
}

addEventListener("pointerdown", () => (isPressing = true));
for (const event of ["pointerup", "pointercancel", "contextmenu"]) {
  addEventListener(event, () => (isPressing = false));
}
sendFormsOnce();
offerCopying();
signOutTogether();
keepLive();
