// The card of one indexed image.

import { createElement, createIcon, createIconButton, createSvgElement } from "./dom.js";
import { createName, escapeUnprintable, getBasename, listMatchFacts } from "./format.js";
import { formatHref, isSearch, openDialog, toggleFeedback } from "./state.js";
import { createThumbnail } from "./thumbnails.js";

export const CARD_COLUMNS = "width,height";

const itemsByCard = new WeakMap();

/** Return the image or hit of each card on the page, in order. */
export function listCardItems() {
  return [...document.querySelectorAll("main .card")].map((card) => itemsByCard.get(card));
}

/** An overlay for an image of `width` × `height` that outlines `box`, and dims the rest. */
export function createOutline({ width, height }, [left, top, right, bottom]) {
  const box = `M${left} ${top}H${right}V${bottom}H${left}z`;
  return createSvgElement(
    "svg",
    { class: "outline", viewBox: `0 0 ${width} ${height}`, "aria-hidden": "true" },
    createSvgElement("path", { class: "outside", d: `M0 0H${width}V${height}H0z${box}` }),
    createSvgElement("path", { class: "border", d: box }),
  );
}

export function createFeedbackButtons(path, state) {
  const labels = { like: "More like this", unlike: "Fewer like this" };
  return Object.entries(labels).map(([key, label]) =>
    createIconButton(key, label, {
      class: `icon-button ${key}`,
      "aria-pressed": String(state[key].includes(path)),
      "data-key": `${key} ${path}`,
      "data-shortcut": key[0],
      onclick: () => toggleFeedback(key, path),
    }),
  );
}

/** A new search keeps the filters of a search, but not the label that was being browsed. */
export function formatSearchHref(path, state) {
  return formatHref({ indexed: path, where: isSearch(state) ? state.where : [] });
}

/** `item` is an image, a hit with a `distance`, or a verified match with a `match_box`. */
export function createCard(item, state) {
  const { path, label, distance, match_box: box } = item;
  const overlays = box && [createOutline(item, box), createElement("span", { class: "badge verified" }, createIcon("check"), "Match")];
  const card = createElement(
    "li",
    { class: box ? "card match" : "card" },
    createElement(
      "a",
      { class: "cell", href: formatSearchHref(path, state), "data-key": `image ${path}`, title: "Find similar images" },
      createThumbnail(path, {}, ...(overlays ?? [])),
    ),
    createElement(
      "div",
      { class: "caption" },
      createName(getBasename(path), { class: "name", title: escapeUnprintable(path) }),
      createElement(
        "span",
        { class: "details" },
        distance != null && createElement("span", { class: "distance", title: "Distance to the query. Re-ranking can put a farther hit first." }, distance.toFixed(3)),
        label && createName(label),
      ),
      createElement(
        "span",
        { class: "card-actions" },
        isSearch(state) && createFeedbackButtons(path, state),
        createIconButton("enlarge", "Enlarge", { "data-shortcut": " ", onclick: () => openDialog({ open: path }) }),
      ),
      box && createElement("span", { class: "facts" }, listMatchFacts(item).join(" · ")),
    ),
  );
  card.style.setProperty("--ratio", item.width / item.height || 1);
  itemsByCard.set(card, item);
  return card;
}
