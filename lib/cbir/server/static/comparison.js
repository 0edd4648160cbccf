// The dialog that compares a file of a duplicate group with its keeper.

import { fetchJson } from "./api.js";
import { createElement } from "./dom.js";
import { createRelationBadge, formatFileDetails } from "./duplicates.js";
import { createName, escapeUnprintable } from "./format.js";
import { createSelection } from "./selection.js";
import { openDialog } from "./state.js";
import { createThumbnail } from "./thumbnails.js";
import { createCloseButton, createStepButtons } from "./viewer.js";
import { Zoom } from "./zoom.js";

function createFigure(pane, ...caption) {
  return createElement("figure", {}, pane, createElement("figcaption", {}, caption));
}

function createLegend() {
  const entries = { different: "differs", uncovered: "only in the keeper", equal: "the same" };
  return Object.entries(entries).map(([name, text]) => createElement("span", { class: `legend ${name}` }, text));
}

function createFileButton(file, isCurrent) {
  const attributes = { class: "example", "aria-pressed": String(isCurrent), title: escapeUnprintable(file.path), "data-key": `file ${file.path}` };
  return createElement("button", { ...attributes, onclick: () => openDialog({ file: file.path }) }, createThumbnail(file.path));
}

export async function createComparison(state, info, signal) {
  const { groups: [group], total } = await fetchJson("duplicates", { offset: Number(state.group) - 1, k: 1 }, { signal });
  if (!group) throw new Error(`There is no group ${state.group}.`);
  const [keeper, ...others] = group.files;
  const file = others.find(({ path }) => path === state.file) ?? others[0];
  const zoom = new Zoom(signal);

  function createFileFigure(each) {
    const details = createElement("span", { class: "details" }, formatFileDetails(each));
    return createFigure(zoom.createPane(each.path), createRelationBadge(each), createName(each.path, { class: "name" }), details, createSelection(each, group, info));
  }

  // The difference is a third pane, so that switching it on keeps the zoom.
  const figures = createElement("div", { class: "comparison" }, createFileFigure(keeper), createFileFigure(file));
  const differenceButton = createElement("button", { class: "button", "data-shortcut": "d", "data-key": "difference" }, "Difference");
  let differenceFigure = null;

  function showDifference(isShown) {
    differenceButton.ariaPressed = String(isShown);
    if (isShown) figures.append((differenceFigure ??= createFigure(zoom.createPane(keeper.path, { other: file.path }), ...createLegend())));
    else differenceFigure?.remove();
  }

  differenceButton.addEventListener("click", () => openDialog({ mode: differenceButton.ariaPressed === "true" ? null : "difference" }));
  const header = createElement(
    "header",
    {},
    createElement("h2", { id: "dialog-title" }, `Group ${group.group} of ${total.toLocaleString("en")}`),
    differenceButton,
    zoom.createControls(),
    createStepButtons("group", group.group - 1, total, (shift) => openDialog({ group: group.group + shift, file: null })),
    createCloseButton(),
  );
  const strip = others.length > 1 && createElement("nav", { class: "file-strip", "aria-label": "Files to compare" }, others.map((each) => createFileButton(each, each === file)));
  return {
    elements: [header, figures, strip || ""],
    zoom,
    returnKey: `group ${group.group}`,
    update: ({ mode }) => showDifference(mode === "difference"),
  };
}
