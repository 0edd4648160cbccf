// Start the page, and render the view of each new state.

import { fetchJson, hasToken, storeToken } from "./api.js";
import { createClustersView, createImagesView, createLabelsView } from "./browse.js";
import { renderDialog } from "./dialog.js";
import { createElement, createMessage, replaceKeepingFocus } from "./dom.js";
import { createDuplicatesView } from "./duplicates.js";
import { escapeUnprintable } from "./format.js";
import { listenForShortcuts } from "./keyboard.js";
import { createErrorMessage } from "./list.js";
import { createSearchView } from "./search.js";
import { formatHref, getQueryKey, getViewKey, isSearch, navigate, readState } from "./state.js";
import { listenForUploads } from "./uploads.js";

const THEME_KEY = "cbir-theme";
const TABS = [
  { view: null, title: "Images", createView: createImagesView },
  { view: "labels", title: "Labels", createView: createLabelsView },
  { view: "clusters", title: "Clusters", createView: createClustersView },
  { view: "duplicates", title: "Duplicates", createView: createDuplicatesView },
];

const main = document.getElementById("main");
const textInput = document.getElementById("text-input");
let current = null; // {viewKey, queryKey, controller, ready}

function renderTabs(currentTab, info) {
  const links = TABS.filter(({ view }) => view !== "duplicates" || info.duplicates).map((tab) => {
    const attributes = { href: formatHref({ view: tab.view }), "aria-current": tab === currentTab && "page", "data-key": tab.title };
    return createElement("a", attributes, tab.title);
  });
  replaceKeepingFocus(document.getElementById("tabs"), ...links);
}

/** A refinement keeps the old results on screen until the new ones arrive. */
async function renderView(state, info, signal, isRefinement) {
  const tab = isSearch(state) ? null : (TABS.find(({ view }) => view === state.view) ?? TABS[0]);
  const savedScroll = history.state?.scrollY;
  const view = (tab?.createView ?? createSearchView)(state, info, signal);
  const hadFocus = main.contains(document.activeElement);
  renderTabs(tab, info);
  document.title = escapeUnprintable(`${view.title} · ${info.name}`);
  textInput.value = state.text ?? "";
  main.setAttribute("aria-busy", "true");
  main.classList.toggle("outdated", isRefinement);
  if (!isRefinement) {
    main.replaceChildren(...view.elements);
    scrollTo(0, 0);
  }
  await view.ready;
  if (signal.aborted) return;
  if (isRefinement) replaceKeepingFocus(main, ...view.elements);
  main.removeAttribute("aria-busy");
  main.classList.remove("outdated");
  if (savedScroll !== undefined) scrollTo(0, savedScroll);
  if (hadFocus && document.activeElement === document.body) main.focus({ preventScroll: true });
}

async function render(info) {
  const state = readState();
  const [viewKey, queryKey] = [getViewKey(state), getQueryKey(state)];
  if (viewKey !== current?.viewKey) {
    const isRefinement = queryKey === current?.queryKey;
    const controller = new AbortController();
    current?.controller.abort();
    current = { viewKey, queryKey, controller };
    current.ready = renderView(state, info, controller.signal, isRefinement);
  }
  if (state.open) await current.ready; // the viewer steps through the cards
  renderDialog(readState(), info);
}

function followLink(event) {
  const link = event.target.closest("a[href]:not([download])");
  if (!link || event.defaultPrevented || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
  event.preventDefault();
  navigate(link.href, { replace: link.href === location.href });
}

function searchForText(event) {
  event.preventDefault();
  const [text, state] = [textInput.value.trim(), readState()];
  if (text) navigate(formatHref({ text, where: isSearch(state) ? state.where : [] }));
}

function createTokenForm() {
  const input = createElement("input", { type: "password", "aria-label": "Token", placeholder: "Token", required: true, pattern: "\\s*[!-~]+\\s*", autocomplete: "current-password" });

  function submitToken(event) {
    event.preventDefault();
    storeToken(input.value.trim());
    start();
  }

  const form = createElement("form", { class: "actions", onsubmit: submitToken }, input, createElement("button", { class: "button primary" }, "Continue"));
  const text = hasToken() ? "That token is not correct. Enter the one that the server was started with." : "Enter the token that the server was started with.";
  return createMessage("lock", "This index needs a token", text, form);
}

async function start() {
  let info;
  try {
    info = await fetchJson("info");
  } catch (error) {
    main.replaceChildren(error.status === 401 ? createTokenForm() : createErrorMessage(error, start));
    main.querySelector("input")?.focus();
    return;
  }
  document.getElementById("index-name").textContent = escapeUnprintable(info.name);
  document.getElementById("text-form").hidden = !info.text;
  document.getElementById("text-form").addEventListener("submit", searchForText);
  if (info.features !== "vectors") listenForUploads();
  listenForShortcuts();
  addEventListener("click", followLink);
  for (const type of ["statechange", "popstate"]) addEventListener(type, () => render(info));
  render(info);
}

function setUpTheme() {
  const { dataset } = document.documentElement;
  dataset.theme = localStorage.getItem(THEME_KEY) ?? "";
  document.getElementById("theme-button").addEventListener("click", () => {
    const [system, opposite] = matchMedia("(prefers-color-scheme: dark)").matches ? ["dark", "light"] : ["light", "dark"];
    dataset.theme = (dataset.theme || system) === system ? opposite : ""; // "" follows the system
    localStorage.setItem(THEME_KEY, dataset.theme);
  });
}

history.scrollRestoration = "manual";
setUpTheme();
start();
