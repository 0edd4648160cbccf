// Keep the one modal dialog in step with the state.

import { createComparison } from "./comparison.js";
import { createElement, createMessage, replaceKeepingFocus } from "./dom.js";
import { closeDialog } from "./state.js";
import { createCloseButton, createViewer } from "./viewer.js";

const dialog = document.getElementById("dialog");
let current = null; // {key, controller, content}

dialog.setAttribute("aria-labelledby", "dialog-title");
dialog.addEventListener("cancel", (event) => {
  event.preventDefault();
  closeDialog();
});
dialog.addEventListener("keydown", (event) => {
  if (!event.ctrlKey && !event.metaKey && current?.content?.zoom?.handleKey(event)) event.preventDefault();
});

function createErrorContent(error) {
  const header = createElement("header", {}, createElement("h2", { id: "dialog-title" }, "Error"), createCloseButton());
  return { elements: [header, createMessage("warning", "That did not load", error.message)] };
}

export async function renderDialog(state, info) {
  const key = state.open || state.group ? JSON.stringify([state.open, state.group, state.file]) : null;
  if (key === (current?.key ?? null)) return current?.content?.update?.(state);
  const previous = current;
  previous?.controller.abort();
  if (!key) {
    current = null;
    dialog.close();
    dialog.replaceChildren();
    document.querySelector(`main [data-key="${CSS.escape(previous.content?.returnKey)}"]`)?.focus();
    return;
  }
  const entry = (current = { key, controller: new AbortController() });
  const { signal } = entry.controller;
  try {
    entry.content = await (state.open ? createViewer : createComparison)(state, info, signal);
  } catch (error) {
    entry.content = createErrorContent(error);
  }
  if (signal.aborted) return;
  entry.content.update?.(state);
  replaceKeepingFocus(dialog, ...entry.content.elements);
  if (!dialog.open) dialog.showModal();
  else if (!dialog.contains(document.activeElement)) dialog.querySelector("[autofocus]").focus();
}
