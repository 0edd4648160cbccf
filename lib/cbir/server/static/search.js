// The view of one query: its picture or words, its verified matches, and its hits.

import { ApiError, fetchJson, fetchListPage } from "./api.js";
import { CARD_COLUMNS, createCard } from "./cards.js";
import { createButton, createElement, createIcon, createIconButton, createMessage } from "./dom.js";
import { createFilterBar } from "./filters.js";
import { createName, escapeUnprintable, formatBytes, formatCount, formatSize, getBasename } from "./format.js";
import { createErrorMessage, createPagedList } from "./list.js";
import { createRegionPicker } from "./region.js";
import { getQueryKey, openDialog, toggleFeedback } from "./state.js";
import { createThumbnail, fetchPicture } from "./thumbnails.js";
import { choosePicture, findUpload } from "./uploads.js";

const PAGE_SIZE = 40;
const MAX_MATCH_COUNT = 100;
const PREVIEW_SIDE = 800;

let lastPreview = null; // refining a query keeps its picture

async function fetchPreview(state, file) {
  if (file) {
    const { url, headers } = await fetchPicture("thumbnail", { size: PREVIEW_SIDE }, { file });
    return { url, isOriginal: true, width: Number(headers.get("Cbir-Width")), height: Number(headers.get("Cbir-Height")) };
  }
  const path = state.indexed;
  const [picture, { width, height }] = await Promise.all([
    fetchPicture("thumbnail", { path, size: PREVIEW_SIDE }),
    fetchJson("image", { path }),
  ]);
  return { ...picture, width, height };
}

async function getPreview(state, file) {
  const key = getQueryKey(state);
  if (lastPreview?.key !== key) {
    const preview = await fetchPreview(state, file);
    if (lastPreview) URL.revokeObjectURL(lastPreview.url);
    lastPreview = { ...preview, key };
  }
  return lastPreview;
}

function createExamples(key, title, state) {
  const items = state[key].map((path) => {
    const label = `Remove ${escapeUnprintable(path)}`;
    const attributes = { class: "example", "aria-label": label, title: label, onclick: () => toggleFeedback(key, path) };
    return createElement("li", {}, createElement("button", attributes, createThumbnail(path), createIcon("close")));
  });
  const heading = createElement("h2", {}, createIcon(key), title);
  return items.length > 0 && createElement("section", { class: `examples ${key}` }, heading, createElement("ul", {}, items));
}

/** Return the panel's `element`, `ready`, and `showMatchBox` of `createRegionPicker`. */
function createQueryPanel(state, info, file) {
  const name = state.text ?? file?.name ?? state.indexed;
  const details = createElement("p", { class: "details" });
  const pictureSlot = createElement("div", { class: "query-slot" });
  const panel = { ready: null, showMatchBox() {} };
  if (!state.text && info.features !== "vectors") {
    pictureSlot.append(createElement("div", { class: "skeleton" }));
    panel.ready = getPreview(state, file).then(
      (preview) => {
        const picker = createRegionPicker(preview.url, preview, state.crop);
        const note = createElement("p", { class: "hint" }, "Its file is missing or has changed. The search uses what the index stored.");
        picker.elements[0].inert = !preview.isOriginal; // a region needs the file
        pictureSlot.replaceChildren(...(preview.isOriginal ? picker.elements : [picker.elements[0], note]));
        panel.showMatchBox = picker.showMatchBox;
        details.textContent = [formatSize(preview), file && formatBytes(file.size)].filter(Boolean).join(" · ");
      },
      () => panel.element.replaceChildren(panel.element.firstChild), // the list of hits has the cause
    );
  }
  const hasFeedback = state.like.length + state.unlike.length > 0;
  const enlargeButton = state.indexed && createIconButton("enlarge", "Enlarge the query", { onclick: () => openDialog({ open: state.indexed }) });
  panel.element = createElement(
    "aside",
    { class: "query-panel", "aria-label": "Query" },
    createElement("header", {}, createElement("div", {}, createElement("h1", { class: state.text && "words" }, createName(name)), details), enlargeButton),
    pictureSlot,
    createExamples("like", "More like", state),
    createExamples("unlike", "Fewer like", state),
    !hasFeedback && createElement("p", { class: "hint feedback-hint" }, "Mark hits with ", createIcon("like"), " or ", createIcon("unlike"), " to refine the search."),
  );
  return panel;
}

function createSectionHeading(title, description) {
  return createElement("header", { class: "section-header" }, createElement("h2", {}, title), createElement("p", {}, description));
}

function listMatchElements(matches, state, panel) {
  if (!matches.length) {
    const text = `No ${state.indexed ? "other " : ""}version of this picture was found${state.where.length ? " within the filters" : ""}.`;
    return [createElement("p", { class: "no-match" }, createElement("strong", {}, "No verified match. "), text)];
  }
  const cards = matches.map((match) => {
    const card = createCard(match, state);
    for (const type of ["pointerenter", "focusin"]) card.addEventListener(type, () => panel.showMatchBox(match.query_box));
    for (const type of ["pointerleave", "focusout"]) card.addEventListener(type, () => panel.showMatchBox(null));
    return card;
  });
  const title = formatCount(matches.length, "verified match", "verified matches");
  return [createSectionHeading(title, "The same picture or scene, with the shared part outlined."), createElement("ol", { class: "cards" }, cards)];
}

function createUploadError(file, info) {
  const chooseButton = createButton("Choose a picture", choosePicture, { icon: "picture", isPrimary: true });
  if (!file) {
    const text = "A picture of your own is not stored, so it is not part of a link and does not survive a reload.";
    return createMessage("picture", "Choose the picture again", text, chooseButton);
  }
  const text = `It has ${formatBytes(file.size)}, and the limit is ${formatBytes(info.limits.upload_bytes)}.`;
  return file.size > info.limits.upload_bytes && createMessage("warning", "That file is too large", text, chooseButton);
}

export function createSearchView(state, info, signal) {
  const file = state.upload && findUpload(state.upload);
  const uploadError = state.upload && createUploadError(file, info);
  if (uploadError) return { title: "Search", elements: [uploadError] };

  const { indexed, text, crop, where, like, unlike } = state;
  const parameters = { ...(file ? {} : { indexed }), crop, where, columns: CARD_COLUMNS };
  const panel = createQueryPanel(state, info, file);
  const matchSection = createElement("section", { class: "matches" });
  const verifiesMatches = info.keypoints && !text;
  const listedPaths = new Set([indexed]);
  // Resolves to the error, if any, so that the hits are shown even so.
  const matchesListed = verifiesMatches && fetchJson("match", { ...parameters, k: MAX_MATCH_COUNT }, { file, signal }).then(
    ({ hits }) => {
      const matches = hits.filter(({ path }) => path !== null && path !== indexed);
      for (const { path } of matches) listedPaths.add(path);
      matchSection.append(...listMatchElements(matches, state, panel));
    },
    (error) => error,
  );

  async function fetchPage(offset, k) {
    const { body: { hits }, snapshot } = await fetchListPage("search", { ...parameters, text, like, unlike, offset, k }, { file, signal });
    const matchError = await matchesListed;
    if (matchError instanceof ApiError) matchSection.replaceChildren(createErrorMessage(matchError, () => location.reload()));
    heading.hidden = false;
    return { items: hits, hasMore: hits.length === k && offset + k <= info.limits.offset, snapshot };
  }

  const heading = verifiesMatches
    ? createSectionHeading("Look-alikes", "Similar, but not verified to be the same picture.")
    : createSectionHeading(text ? "Images for these words" : "Similar images", "The best come first.");
  heading.hidden = true;
  const list = createPagedList({
    className: "cards",
    pageSize: PAGE_SIZE,
    signal,
    fetchPage,
    createItem: (hit) => !listedPaths.has(hit.path) && createCard(hit, state),
    createEmptyMessage: () =>
      where.length
        ? createMessage("filter", "No other image meets these conditions", "Remove a filter to see more.")
        : createMessage("picture", "The index has no other image"),
  });
  const hitSection = createElement("section", { class: "hits" }, heading, list.element);
  const results = createElement("div", { class: "results" }, createFilterBar(state, info), matchSection, hitSection);
  return {
    title: text ?? getBasename(file?.name ?? indexed),
    elements: [createElement("div", { class: "search-layout" }, panel.element, results)],
    ready: Promise.all([panel.ready, list.ready]),
  };
}
