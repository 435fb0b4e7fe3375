// Conveniences only: every page works without this file.
"use strict";

document.documentElement.classList.add("js");

document.addEventListener("click", async (event) => {
  for (const menu of document.querySelectorAll(".menu[open]")) {
    if (!menu.querySelector("summary").contains(event.target)) menu.open = false;
  }
  const button = event.target.closest("[data-copy]");
  if (!button) return;
  const source = document.getElementById(button.dataset.copy);
  // There is no clipboard on plain http away from this machine, so there the text is only selected.
  if (!navigator.clipboard) return getSelection().selectAllChildren(source);
  await navigator.clipboard.writeText(source.textContent);
  button.textContent = "Copied";
  setTimeout(() => (button.textContent = "Copy"), 1500);
});

document.addEventListener("change", ({ target }) => {
  if (!target.matches("[data-tick-all]")) return;
  for (const box of target.closest(".card").querySelectorAll("[name=key], [name=file]")) box.checked = target.checked;
});

// A run belongs to the cache that was chosen before.
document.addEventListener("change", ({ target }) => {
  const dependent = target.dataset.resets && target.form.elements[target.dataset.resets];
  if (dependent) dependent.value = "";
});

// What was pasted is kept out of the address, so this tab remembers it for the way back: for one sign-in, and no longer.
document.addEventListener("input", ({ target }) => {
  if (target.matches("[data-remember]")) sessionStorage.setItem(location.pathname, target.value);
});
function recall() {
  const { signIn } = document.getElementById("page").dataset;
  if (sessionStorage.getItem("sign-in") !== signIn) sessionStorage.clear();
  sessionStorage.setItem("sign-in", signIn);
  const box = document.querySelector("[data-remember]");
  if (box) box.value = sessionStorage.getItem(location.pathname) ?? box.value;
}
for (const name of ["DOMContentLoaded", "htmx:afterSettle", "htmx:historyRestore"]) document.addEventListener(name, recall);

// htmx would send a form although its button says not to.
document.addEventListener("submit", (event) => event.submitter?.formMethod === "dialog" && event.stopPropagation(), true);

// A second click on a form that leaves the page would send it twice.
document.addEventListener("submit", (event) => {
  if (!event.target.matches("[enctype]")) return;
  if (event.target.classList.contains("htmx-request")) event.preventDefault();
  event.target.classList.add("htmx-request");
});
addEventListener("pageshow", () => document.querySelector("form[enctype].htmx-request")?.classList.remove("htmx-request"));

// htmx keeps the focus only on what has an id. This finds the same link, box or button in what replaced it.
let focused = null;
const likeness = (each) => [each.tagName, each.name, each.value, each.pathname, each.textContent.replace(/[\d,+]/g, "")].join();
document.addEventListener("htmx:beforeSwap", () => {
  focused = document.activeElement === document.body ? null : likeness(document.activeElement);
});
document.addEventListener("htmx:afterSettle", () => {
  if (!focused || document.activeElement !== document.body) return;
  const candidates = document.querySelectorAll("a, button, input, select, summary");
  [...candidates].find((each) => likeness(each) === focused)?.focus({ preventScroll: true });
});

// The search box shows, and takes text, before the scripts have arrived.
document.addEventListener("DOMContentLoaded", () => {
  const box = document.getElementById("q");
  if (box && box.value !== box.defaultValue) htmx.trigger(box, "input");
});

// Back loads a page anew, so that it is never stale. This returns it to where it was scrolled.
document.addEventListener("htmx:beforeRequest", ({ detail }) => {
  if (detail.boosted) sessionStorage.setItem(`scroll ${location.href}`, scrollY);
});
addEventListener("popstate", () => sessionStorage.setItem("returning to", location.href));
addEventListener("load", () => {
  const top = sessionStorage.getItem(`scroll ${location.href}`);
  if (top !== null && sessionStorage.getItem("returning to") === location.href) setTimeout(() => scrollTo(0, top));
  sessionStorage.removeItem("returning to");
});

const SHORTCUTS = { "/": "#q", j: "#next", k: "#previous" };

document.addEventListener("keydown", (event) => {
  const typing = event.target.matches("textarea, select, input:not([type=checkbox])");
  if (typing || event.ctrlKey || event.metaKey || event.altKey || !Object.hasOwn(SHORTCUTS, event.key)) return;
  const target = document.querySelector(SHORTCUTS[event.key]);
  if (!target) return;
  event.preventDefault();
  if (target.matches("a")) target.click();
  else target.select();
});

// A live region waits while its tab is hidden, or while something in it is selected or ticked.
// That can begin while the answer is on its way, so it is checked again before the swap.
function holdIfInUse(region, event) {
  if (!region.matches("[data-live]")) return;
  const selection = getSelection();
  const selecting = !selection.isCollapsed && region.contains(selection.anchorNode);
  if (document.hidden || selecting || region.querySelector("input:checked, details[open]")) event.preventDefault();
}
document.addEventListener("htmx:beforeRequest", (event) => holdIfInUse(event.detail.elt, event));
document.addEventListener("htmx:beforeSwap", (event) => holdIfInUse(event.detail.requestConfig.elt, event));

// An answer for a page that was left would still set the address and the title. The listener goes on the
// element, since the events of one that is no longer on the page do not reach the document.
function dropIfLeft(event) {
  if (!event.detail.target.isConnected) event.preventDefault();
}
document.addEventListener("htmx:beforeSend", (event) => event.detail.target.addEventListener("htmx:beforeSwap", dropIfLeft));

// Swapping in the same markup would only close tooltips and lose a click that is under way.
document.addEventListener("htmx:beforeSwap", (event) => {
  const region = event.detail.requestConfig.elt;
  if (!region.matches("[data-live][hx-select]")) return;
  const fresh = new DOMParser().parseFromString(event.detail.serverResponse, "text/html").getElementById(region.id);
  if (fresh && fresh.textContent === region.textContent) event.detail.shouldSwap = false;
});

// A search that could not be sent is tried again, for as long as its page is open.
let searchAgain = 0;
document.addEventListener("htmx:sendError", ({ detail: { elt } }) => {
  document.getElementById("offline").hidden = false;
  if (elt.id !== "search") return;
  clearTimeout(searchAgain);
  searchAgain = setTimeout(() => elt.isConnected && htmx.trigger(elt, "submit"), 2000);
});
document.addEventListener("htmx:afterOnLoad", () => (document.getElementById("offline").hidden = true));
