// The views of the collection: its images, its labels and its clusters.

import { fetchListPage } from "./api.js";
import { CARD_COLUMNS, createCard } from "./cards.js";
import { createElement, createMessage } from "./dom.js";
import { createFilterBar, formatCondition } from "./filters.js";
import { createName, formatCount } from "./format.js";
import { createPagedList } from "./list.js";
import { formatHref, refineState } from "./state.js";
import { createThumbnail } from "./thumbnails.js";

const PAGE_SIZE = 48;

export function createHeading(title, subtitle, ...controls) {
  const text = createElement("div", {}, createElement("h1", {}, title), subtitle);
  return createElement("header", { class: "view-header" }, text, controls);
}

/** Return the `fetchPage` of a list, for a route whose response has `total` and the list `field`. */
export function createPageFetcher(route, field, parameters, signal, onResponse) {
  return async (offset, k) => {
    const { body, snapshot } = await fetchListPage(route, { ...parameters, offset, k }, { signal });
    onResponse(body);
    return { items: body[field], hasMore: offset + k < body.total, snapshot };
  };
}

function createTile(href, path, title, details) {
  const caption = [createName(title, { class: "name" }), createElement("span", { class: "details" }, details)];
  const link = createElement("a", { class: "cell", href }, createThumbnail(path, { alt: "" }), caption);
  return createElement("li", { class: "tile" }, link);
}

export function createImagesView(state, info, signal) {
  const isFiltered = state.where.length > 0 || state.cluster !== null;
  const hasPictures = info.features !== "vectors";
  const hint = hasPictures ? "Select one to find others like it, or drop or paste a picture of your own." : "Select one to find its neighbours.";
  const subtitle = createElement("p", {}, hint);
  const title = createElement("span", {}, isFiltered ? "Images" : formatCount(info.images, hasPictures ? "image" : "vector"));
  const parameters = { where: state.where, cluster: state.cluster, columns: CARD_COLUMNS };
  const { element, ready } = createPagedList({
    className: "cards",
    pageSize: PAGE_SIZE,
    signal,
    fetchPage: createPageFetcher("images", "images", parameters, signal, ({ total }) => {
      const suffix = isFiltered && total >= info.limits.listed ? " or more" : "";
      title.textContent = formatCount(total, hasPictures ? "image" : "vector") + suffix;
    }),
    createItem: (image) => createCard(image, state),
    createEmptyMessage: () =>
      isFiltered
        ? createMessage("filter", "No image meets these conditions", "Remove a filter to see more.")
        : createMessage("picture", "The index is empty", "Add images to the source, and run `cbir index` again."),
  });
  return { title: "Images", elements: [createHeading(title, subtitle, createFilterBar(state, info)), element], ready };
}

export function createLabelsView(state, info, signal) {
  const title = createElement("span", {}, "Labels");
  const input = createElement("input", { type: "search", placeholder: "Find a label", "aria-label": "Find a label", value: state.contains, "data-key": "contains" });

  function findLabels(event) {
    event.preventDefault();
    refineState({ contains: input.value || null, count: null });
  }

  input.addEventListener("input", (event) => input.value || findLabels(event));
  const { element, ready } = createPagedList({
    className: "tiles",
    pageSize: PAGE_SIZE,
    signal,
    fetchPage: createPageFetcher("labels", "labels", { contains: state.contains }, signal, ({ total }) => {
      title.textContent = formatCount(total, "label");
    }),
    createItem: ({ label, images, path }) =>
      createTile(formatHref({ where: formatCondition("label", "=", label) }), path, label, formatCount(images, "image")),
    createEmptyMessage: () =>
      state.contains
        ? createMessage("search", "No label contains that text")
        : createMessage("picture", "No image has a label", "A label is the name of an image's directory, or a column of --metadata."),
  });
  const subtitle = createElement("p", {}, "From directory names, or from your metadata.");
  return { title: "Labels", elements: [createHeading(title, subtitle, createElement("form", { onsubmit: findLabels }, input)), element], ready };
}

export function createClustersView(state, info, signal) {
  const title = createElement("span", {}, "Clusters");
  const { element, ready } = createPagedList({
    className: "tiles",
    pageSize: PAGE_SIZE,
    signal,
    fetchPage: createPageFetcher("clusters", "clusters", {}, signal, ({ total }) => {
      title.textContent = formatCount(total, "cluster");
    }),
    createItem: ({ cluster, images, path }) =>
      createTile(formatHref({ cluster }), path, `Cluster ${cluster}`, formatCount(images, "image")),
    createEmptyMessage: () => createMessage("picture", "The index is empty"),
  });
  const subtitle = createElement("p", {}, "Groups of images that look alike, largest first, each shown by its most typical image.");
  return { title: "Clusters", elements: [createHeading(title, subtitle), element], ready };
}
