// Live updates and keys. Everything else works without this file.
"use strict";

const EVERY = { busy: 700, shown: 3000, hidden: 30000 };
const PATIENCE = 10000;
const byId = (id) => document.getElementById(id);

function isEdited(node) {
  return [...(node.querySelectorAll?.("input:not([type=hidden])") ?? [])].some((input) =>
    ["radio", "checkbox"].includes(input.type)
      ? input.checked !== input.defaultChecked
      : input.value !== input.defaultValue,
  );
}

// An inbox keeps its rows where they are. One that no longer waits is greyed out, and new ones are only announced.
function holdSteady(old, fresh) {
  const idsIn = (node) => new Set([...node.querySelectorAll("[data-row]")].map((row) => row.id));
  const [shown, waiting] = [idsIn(old), idsIn(fresh)];
  for (const row of old.querySelectorAll("[data-row]")) {
    row.classList.toggle("gone-by", !waiting.has(row.id));
    const box = row.querySelector("[type=checkbox]");
    if (box) box.disabled = !waiting.has(row.id);
  }
  const outlived = [...old.querySelectorAll("[data-while]")].filter((note) => !fresh.querySelector(`#${note.id}`));
  for (const note of outlived) note.classList.add("outlived");
  byId("arrived").hidden = !outlived.length && [...waiting].every((id) => shown.has(id));
}

// Changes only what differs, so focus and selections stay. A form stays as it is: what it submits is what was shown.
function patch(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeName === "FORM") {
    // This kind of field repeats a figure that is shown outside the form.
    for (const input of old.querySelectorAll("[data-follows]")) input.value = fresh.elements[input.name].value;
    return;
  }
  if (old.matches?.("[data-steady]:has([data-row])")) return holdSteady(old, fresh);
  if (old.matches?.(".rows:hover")) return old.classList.toggle("paused", old.textContent !== fresh.textContent);
  if (old.nodeType !== Node.ELEMENT_NODE) {
    old.nodeValue = fresh.nodeValue;
    return;
  }
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    if (name === "open" || old.hasAttribute("data-needs-script")) continue;
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
    else if (old.getAttribute(name) !== fresh.getAttribute(name)) old.setAttribute(name, fresh.getAttribute(name));
  }
  const keyOf = (node) => `${node.nodeName}#${node.getAttribute?.("id") ?? ""}`;
  const unmatched = Map.groupBy(old.childNodes, keyOf);
  const pairs = [...fresh.childNodes].map((child) => [unmatched.get(keyOf(child))?.shift(), child]);
  for (const gone of [...unmatched.values()].flat()) if (!isEdited(gone)) gone.remove();
  // Elements that are there already never move, since moving one takes its focus away.
  let previous = null;
  for (const [kept, child] of pairs) {
    if (kept) patch(kept, child);
    const node = kept ?? child;
    const next = previous ? previous.nextSibling : old.firstChild;
    const isBehind = kept && previous?.compareDocumentPosition(kept) & Node.DOCUMENT_POSITION_PRECEDING;
    const isLoose = node.nodeType !== Node.ELEMENT_NODE && node !== next;
    if (!kept || isBehind || isLoose) old.insertBefore(node, next);
    previous = node;
  }
}

let updatedAt = new Date();
let timer;

function report(trouble) {
  byId("freshness").hidden = Boolean(trouble);
  byId("stalled").hidden = !trouble;
  const text = trouble ? `Live updates have stopped: ${trouble}. This is how things stood at ${updatedAt.toISOString().slice(11, 19)} UTC.` : "";
  const words = byId("stalled").lastElementChild;
  if (words.textContent !== text) words.textContent = text;
}

async function refresh() {
  const began = Date.now();
  try {
    const options = { headers: { "Backstay-Poll": document.body.dataset.about }, signal: AbortSignal.timeout(PATIENCE) };
    const response = await fetch(document.body.dataset.source, options);
    const fresh = new DOMParser().parseFromString(await response.text(), "text/html");
    // Whoever comes to this browser next must not find an operator's page.
    if (response.status === 401) document.body.classList.add("signed-out");
    if (response.status === 401) report("you are signed out; reload to sign in");
    else if (response.status === 503) report("the server can't reach its store");
    else if (!response.ok || !fresh.body.dataset.epoch) report(`the server answers ${response.status} without them`);
    else {
      const current = document.querySelector("[aria-current=page]")?.dataset.key;
      fresh.querySelector(`[data-key="${current}"]`)?.setAttribute("aria-current", "page");
      for (const region of document.querySelectorAll("[data-live]")) patch(region, fresh.getElementById(region.id));
      if (byId("outdated")) byId("outdated").hidden = fresh.body.dataset.epoch === document.body.dataset.epoch;
      if (fresh.body.dataset.state !== document.body.dataset.state) document.querySelector("[data-message]")?.classList.add("outlived");
      showScriptedParts();
      updatedAt = new Date();
      report(null);
    }
  } catch {
    report("the server doesn't answer");
  }
  schedule(Date.now() - began);
}

function schedule(took) {
  const pause = document.hidden ? EVERY.hidden : document.querySelector("[data-busy]") ? EVERY.busy : EVERY.shown;
  clearTimeout(timer);
  // A slow page asks less often, so that watching an incident doesn't add to it.
  timer = setTimeout(refresh, Math.max(pause, Math.min(4 * took, PATIENCE)));
}

function showScriptedParts() {
  for (const part of document.querySelectorAll("[data-needs-script]")) part.hidden = false;
}

// After Back, reload a page that came from memory, since its session may have ended, and undo the browser's refilling of filters.
window.addEventListener("pageshow", (event) => {
  if (event.persisted) location.reload();
  else if (performance.getEntriesByType("navigation")[0]?.type !== "navigate") {
    for (const form of document.forms) if (form.method === "get") form.reset();
  }
});

if (document.body.dataset.source) {
  // After a refusal the address is the form's, and a reload would send it again.
  if (document.querySelector("[role=alert][data-message]")) history.replaceState(null, "", document.body.dataset.here);
  showScriptedParts();
  report(null);
  schedule(0);
  document.addEventListener("visibilitychange", () => document.hidden || refresh());
}

// Unlike a cookie, this storage is for one port. It lets an address without the session's key open signed in.
const root = localStorage.getItem("backstay-root");
const signIn = document.querySelector("[data-resume]");
if (document.body.dataset.root) localStorage.setItem("backstay-root", document.body.dataset.root);
else if (root && signIn) {
  // If that session has ended, the server sends us back here.
  localStorage.removeItem("backstay-root");
  location.replace(root + signIn.dataset.resume);
}

if (byId("insecure")) byId("insecure").hidden = window.isSecureContext;

const keys = byId("keys")?.firstElementChild;
if (keys) {
  keys.parentElement.hidden = false;
  keys.checked = localStorage.getItem("backstay-keys") !== "off";
  keys.addEventListener("change", () => localStorage.setItem("backstay-keys", keys.checked ? "on" : "off"));
}

document.addEventListener("keydown", (event) => {
  const menu = document.querySelector(".menu[open]");
  if (event.key === "Escape" && menu) {
    menu.open = false;
    menu.firstElementChild.focus();
  }
  if (!keys?.checked || event.ctrlKey || event.metaKey || event.altKey || event.target.closest("input, select")) return;
  const target = [...document.querySelectorAll("[data-key]")].find((each) => each.dataset.key === event.key);
  if (target) {
    event.preventDefault();
    target.click();
  }
});

document.addEventListener("click", (event) => {
  // The second click of a double click could land on the next page, which may have the next call's Approve button.
  if (event.detail > 1 && event.target.closest("form[method=post] button")) event.preventDefault();
  const summary = event.target.closest(".menu > summary");
  if (summary && !summary.parentElement.open) {
    event.preventDefault();
    document.querySelector(".menu[open]")?.removeAttribute("open");
    summary.parentElement.open = true;
    summary.parentElement.querySelector("[name=reason]")?.focus();
  } else if (!event.target.closest(".menu")) {
    document.querySelector(".menu[open]")?.removeAttribute("open");
  }
});

// A search for something rare can take seconds, during which the rows on the page are not its results.
document.addEventListener("submit", (event) => {
  if (event.target.matches("[role=search]")) event.target.querySelector("button").textContent = "Searching…";
});

document.addEventListener("change", (event) => {
  const boxes = byId(event.target.dataset.all)?.querySelectorAll("[name=effect]:enabled") ?? [];
  for (const box of boxes) box.checked = event.target.checked;
  // A changed option is not part of the plan that is shown, so that plan can't be confirmed until it is made again.
  const confirm = byId(event.target.form?.dataset.replans)?.querySelector("button");
  if (confirm) {
    confirm.disabled = true;
    confirm.textContent = "Plan again first";
  }
});
