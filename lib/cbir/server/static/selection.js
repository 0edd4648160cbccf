// The copies that a reviewer has chosen to keep. This browser stores their paths.

import { createElement } from "./dom.js";

const getStorageKey = (info) => `cbir-kept ${info.name}`;

export function readKeptPaths(info) {
  return new Set(JSON.parse(localStorage.getItem(getStorageKey(info)) ?? "[]"));
}

/** Make each checkbox within `root` show whether its file is on the list. */
function updateCheckboxes(root, keptPaths) {
  for (const checkbox of root.querySelectorAll(".selection input:enabled")) checkbox.checked = !keptPaths.has(checkbox.value);
}

/** Return the checkbox of a copy, or the reason that `file` is never on the list. */
export function createSelection(file, group, info) {
  const hasChanged = file.changed || (!file.keep && group.files[0].changed);
  if (hasChanged) {
    const text = file.changed ? "Missing or changed since the job" : "Not listed: its keeper has changed";
    return createElement("span", { class: "selection warning" }, text);
  }
  if (file.keep) return createElement("span", { class: "selection" }, "Always kept");

  function storeChoice({ target }) {
    const keptPaths = readKeptPaths(info);
    keptPaths[target.checked ? "delete" : "add"](file.path);
    localStorage.setItem(getStorageKey(info), JSON.stringify([...keptPaths]));
    updateCheckboxes(document, keptPaths);
  }

  const isListed = !readKeptPaths(info).has(file.path);
  const checkbox = createElement("input", { type: "checkbox", value: file.path, checked: isListed, onchange: storeChoice, "data-key": "selection" });
  return createElement("label", { class: "selection" }, checkbox, "List for deletion");
}
