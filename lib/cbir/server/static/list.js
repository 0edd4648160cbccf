// A list that loads a page at a time, with its loading, empty and error states.

import { announce, createButton, createElement, createMessage } from "./dom.js";
import { formatCount } from "./format.js";
import { readState, refineState } from "./state.js";

const SKELETON_COUNT = 12;
const MAX_REQUEST_COUNT = 1000; // the server's limit on k

export function createErrorMessage(error, retry) {
  const isTransient = !error.status || error.status === 401 || error.status >= 500;
  const action = isTransient ? createButton("Try again", error.status === 401 ? () => location.reload() : retry) : null;
  return createMessage("warning", isTransient ? "That did not load" : "That did not work", error.message, action);
}

/**
 * Return the list's `element`, and `ready`, which resolves once the first request has ended.
 *
 * `fetchPage(offset, k)` resolves to `{items, hasMore, snapshot}`. Pages of two snapshots do not fit
 * together, so the list is then loaded again. `createItem` may return null to omit an item.
 */
export function createPagedList({ className, pageSize, fetchPage, createItem, createEmptyMessage, signal }) {
  const skeletons = Array.from({ length: SKELETON_COUNT }, () => createElement("li", { class: "skeleton" }));
  const list = createElement("ol", { class: className, "aria-busy": "true" }, skeletons);
  const footer = createElement("div", { class: "list-footer" });
  let offset = 0;
  let listedSnapshot = null;

  async function loadPage(k) {
    footer.querySelector("button")?.setAttribute("aria-busy", "true");
    try {
      const { items, hasMore, snapshot } = await fetchPage(offset, k);
      signal.throwIfAborted();
      if (offset && snapshot !== listedSnapshot) {
        const count = Math.min(offset + k, MAX_REQUEST_COUNT);
        offset = 0;
        return await loadPage(count);
      }
      listedSnapshot = snapshot;
      if (!offset) list.replaceChildren();
      const elements = items.map(createItem).filter(Boolean);
      const hadFocus = footer.contains(document.activeElement);
      list.append(...elements);
      if ((offset += items.length) > pageSize) refineState({ count: offset }, { replace: true });
      const count = list.childElementCount;
      const button = createButton("Load more", () => button.ariaBusy || loadPage(pageSize));
      footer.replaceChildren(hasMore ? button : count ? "" : createEmptyMessage());
      if (hadFocus) elements[0]?.querySelector("a")?.focus({ preventScroll: true });
      announce(`${formatCount(count, "item")} shown`);
    } catch (error) {
      if (signal.aborted) return;
      footer.replaceChildren(createErrorMessage(error, () => loadPage(k)));
    }
    for (const skeleton of skeletons) skeleton.remove();
    list.removeAttribute("aria-busy");
  }

  const initialCount = Math.min(Math.max(Number.parseInt(readState().count) || 0, pageSize), MAX_REQUEST_COUNT);
  return { element: createElement("div", {}, list, footer), ready: loadPage(initialCount) };
}
