// The dialog that enlarges one image beside its details.

import { fetchJson } from "./api.js";
import { createOutline, formatSearchHref, listCardItems } from "./cards.js";
import { createElement, createIcon, createIconButton } from "./dom.js";
import { formatCondition } from "./filters.js";
import { createName, formatBytes, formatSize, getBasename, listMatchFacts } from "./format.js";
import { closeDialog, formatHref, openDialog } from "./state.js";
import { Zoom } from "./zoom.js";

export function createCloseButton() {
  return createIconButton("close", "Close", { onclick: closeDialog, "data-key": "close", autofocus: true });
}

/** Return the buttons that call `step(-1)` and `step(1)`, for item `index` of `count`. */
export function createStepButtons(noun, index, count, step) {
  return [["previous", "Previous", -1, "ArrowLeft"], ["next", "Next", 1, "ArrowRight"]].map(([icon, label, shift, key]) => {
    const isEnabled = index >= 0 && index + shift >= 0 && index + shift < count;
    return createIconButton(icon, `${label} ${noun}`, {
      "aria-disabled": String(!isEnabled), // unlike `disabled`, this keeps the focus
      "data-key": icon,
      "data-shortcut": key,
      onclick: () => isEnabled && step(shift),
    });
  });
}

function listDetails(hit, { path, label, cluster, ...columns }, info) {
  const createLink = (state, text) => createElement("a", { href: formatHref(state) }, createName(text));
  const { width, height, file_size: fileSize, date_taken: dateTaken, format, ...metadata } = columns;
  const formatValue = (name, value) => (info.columns[name]?.startsWith("timestamp") ? value.replace("T", " ") : String(value));
  const details = [
    ["Match", hit?.match_box && listMatchFacts(hit).join(", ")],
    ["Distance", hit?.distance?.toFixed(4)],
    ["Path", createName(path)],
    ["Label", label && createLink({ where: formatCondition("label", "=", label) }, label)],
    ["Cluster", createLink({ cluster }, String(cluster))],
    ["Pixels", width && formatSize({ width, height })],
    ["File", width && [format, formatBytes(fileSize)].join(", ")],
    ["Taken", dateTaken && formatValue("date_taken", dateTaken)],
    ...Object.entries(metadata).map(([name, value]) => [createName(name), value !== null && createName(formatValue(name, value))]),
  ];
  return details.filter(([, value]) => value).flatMap(([term, value]) => [createElement("dt", {}, term), createElement("dd", {}, value)]);
}

export function createViewer(state, info, signal) {
  const path = state.open;
  const items = listCardItems();
  const index = items.findIndex((item) => item.path === path);
  const hit = items[index];
  const zoom = new Zoom(signal);
  const details = createElement("dl", { class: "properties" });
  fetchJson("image", { path }, { signal }).then(
    (image) => details.append(...listDetails(hit, image, info)),
    (error) => details.replaceWith(createElement("p", { role: "alert" }, error.message)),
  );
  const header = createElement(
    "header",
    {},
    createElement("h2", { id: "dialog-title" }, createName(getBasename(path))),
    zoom.createControls(),
    createStepButtons("image", index, items.length, (shift) => openDialog({ open: items[index + shift].path })),
    createCloseButton(),
  );
  const searchLink = createElement("a", { class: "button primary", href: formatSearchHref(path, state), "data-key": "search" }, createIcon("search"), "Find similar");
  const pane = zoom.createPane(path, { overlay: hit?.match_box && createOutline(hit, hit.match_box) });
  const body = createElement("div", { class: hit?.match_box ? "viewer match" : "viewer" }, pane, createElement("aside", {}, details, searchLink));
  return { elements: [header, body], zoom, returnKey: `image ${path}` };
}
