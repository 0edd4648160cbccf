// Pictures that are chosen, dropped or pasted. They stay in this tab's memory, under a random id.

import { formatHref, isSearch, navigate, readState } from "./state.js";

const filesById = new Map();

export function findUpload(id) {
  return filesById.get(id);
}

export function choosePicture() {
  document.getElementById("file-input").click();
}

function searchForFile(file) {
  const id = crypto.getRandomValues(new Uint32Array(1))[0].toString(36);
  const state = readState();
  filesById.set(id, file);
  navigate(formatHref({ upload: id, where: isSearch(state) ? state.where : [] }));
}

export function listenForUploads() {
  const input = document.getElementById("file-input");
  const overlay = document.getElementById("drop-overlay");
  const button = document.getElementById("choose-button");
  button.hidden = false;
  button.addEventListener("click", choosePicture);
  input.addEventListener("change", () => {
    if (input.files.length) searchForFile(input.files[0]);
    input.value = ""; // so that choosing the same file again is a change
  });
  addEventListener("paste", ({ clipboardData: { files } }) => files.length && searchForFile(files[0]));
  addEventListener("dragover", (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    overlay.hidden = false;
  });
  overlay.addEventListener("dragleave", () => (overlay.hidden = true));
  addEventListener("drop", (event) => {
    overlay.hidden = true;
    if (!event.dataTransfer.files.length) return;
    event.preventDefault();
    searchForFile(event.dataTransfer.files[0]);
  });
}
