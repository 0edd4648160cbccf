// The view of the duplicate groups, and the download of the copies' paths.

import { callApi } from "./api.js";
import { createHeading, createPageFetcher } from "./browse.js";
import { createButton, createElement, createMessage } from "./dom.js";
import { createName, escapeUnprintable, formatBytes, formatCount, formatSize } from "./format.js";
import { createPagedList } from "./list.js";
import { createSelection, readKeptPaths } from "./selection.js";
import { formatHref, openDialog } from "./state.js";
import { createThumbnail } from "./thumbnails.js";

const PAGE_SIZE = 24;
const RELATION_NAMES = { keeper: "Keeper", identical: "Identical", copy: "Copy", edited: "Edited" };

export function createRelationBadge(file) {
  return createElement("span", { class: `badge ${file.relation}` }, RELATION_NAMES[file.relation]);
}

export function formatFileDetails(file) {
  return `${formatSize(file)} · ${formatBytes(file.file_size)}`;
}

function createFileItem(file, group, info) {
  const changes = { group: group.group, file: file === group.files[0] ? null : file.path };

  function openComparison(event) {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    openDialog(changes);
  }

  const attributes = { class: "cell", href: formatHref({ view: "duplicates", ...changes }), title: "Compare", onclick: openComparison, "data-key": `group ${group.group}` };
  return createElement(
    "li",
    {},
    createElement("a", attributes, createThumbnail(file.path, {}, createRelationBadge(file))),
    createName(file.path, { class: "name", title: escapeUnprintable(file.path) }),
    createElement("span", { class: "details" }, formatFileDetails(file)),
    createSelection(file, group, info),
  );
}

function createGroupItem(group, info) {
  const shownCount = group.files.length;
  const facts = [
    formatCount(group.members, "file") + (shownCount < group.members ? `, of which ${shownCount} are shown` : ""),
    group.saving > 0 && `frees ${formatBytes(group.saving)}`,
  ];
  const header = createElement(
    "header",
    {},
    createElement("h2", {}, `Group ${group.group}`),
    createElement("p", { class: "details" }, facts.filter(Boolean).join(" · ")),
    createButton("Compare", () => openDialog({ group: group.group })),
  );
  const files = createElement("ul", {}, group.files.map((file) => createFileItem(file, group, info)));
  const item = createElement("li", { class: "group" }, header, files);
  item.style.setProperty("--count", Math.min(shownCount, 6));
  return item;
}

async function downloadPaths(info, status) {
  status.textContent = "Checking the files…";
  // The stored paths may be of an earlier run.
  const selection = { keep: [...readKeptPaths(info)], ignore_unknown: true };
  try {
    const response = await callApi("duplicates/paths", {}, { json: selection });
    const href = URL.createObjectURL(await response.blob());
    createElement("a", { href, download: "copies.txt" }).click();
    const [listedCount, omittedCount] = ["Cbir-Listed", "Cbir-Omitted"].map((name) => Number(response.headers.get(name)));
    status.textContent = `copies.txt lists ${formatCount(listedCount, "path")}, relative to ${info.source}.`;
    if (omittedCount) {
      status.append(` It omits ${formatCount(omittedCount, "copy", "copies")}: the file or its keeper has changed, or the name has a line break.`);
    }
  } catch (error) {
    status.textContent = error.message;
  }
}

export function createDuplicatesView(state, info, signal) {
  const title = createElement("span", {}, "Duplicates");
  const subtitle = createElement("p");
  const status = createElement("p", { class: "notice", role: "status" });
  const button = createButton("Download the list", () => downloadPaths(info, status), { icon: "download", isPrimary: true, hidden: true });
  const { element, ready } = createPagedList({
    className: "groups",
    pageSize: PAGE_SIZE,
    signal,
    fetchPage: createPageFetcher("duplicates", "groups", {}, signal, ({ total, copies, saving }) => {
      if (!total) return;
      title.textContent = `${formatCount(total, "group")} of duplicates`;
      subtitle.textContent = `The job found ${formatCount(copies, "copy", "copies")}, of ${formatBytes(saving)} in all. Uncheck any that you want to keep, then download the list of the rest. This page deletes nothing.`;
      button.hidden = false;
    }),
    createItem: (group) => createGroupItem(group, info),
    createEmptyMessage: () => createMessage("check", "No duplicates", "`cbir duplicates` found no copies in this index."),
  });
  return { title: "Duplicates", elements: [createHeading(title, subtitle, button), status, element], ready };
}
