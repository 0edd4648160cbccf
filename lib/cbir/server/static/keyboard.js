// Shortcuts. A button with `data-shortcut` is pressed by that key, within its card or dialog.

const TARGET_IDS = { o: "choose-button", f: "filter-button", "?": "help-button" };

/** Return the cell that an arrow `key` leads to from `cell`. */
function findAdjacentCell(cell, key) {
  const cells = [...document.querySelectorAll("main .cell")];
  const index = cells.indexOf(cell);
  if (key === "ArrowLeft" || key === "ArrowRight") return cells[index + (key === "ArrowLeft" ? -1 : 1)];
  const origin = cell.getBoundingClientRect();
  const candidates = key === "ArrowDown" ? cells.slice(index + 1) : cells.slice(0, index).reverse();
  const others = candidates.map((element) => ({ element, box: element.getBoundingClientRect() }));
  const rowTop = others.find(({ box }) => Math.abs(box.top - origin.top) > 1)?.box.top;
  const measureShift = ({ box }) => Math.abs(box.left + box.right - origin.left - origin.right);
  const row = others.filter(({ box }) => Math.abs(box.top - rowTop) <= 1);
  return row.sort((first, second) => measureShift(first) - measureShift(second))[0]?.element;
}

/** Return whether `key` was a shortcut. */
function runShortcut(key, target) {
  const dialog = document.querySelector("dialog[open]");
  const scope = dialog ?? target.closest(".card");
  // Space presses a focused button, as usual.
  const button = (key !== " " || target.matches("a")) && scope?.querySelector(`[data-shortcut="${CSS.escape(key)}"]`);
  if (button) button.click();
  if (button || dialog) return Boolean(button);
  const cell = target.closest("main li")?.querySelector(".cell");
  if (cell && key.startsWith("Arrow")) findAdjacentCell(cell, key)?.focus();
  else if (key === "g") document.querySelector("main .cell")?.focus();
  else if (key === "/") document.getElementById("text-input").select();
  else if (Object.hasOwn(TARGET_IDS, key)) document.getElementById(TARGET_IDS[key])?.click();
  else return false;
  return true;
}

export function listenForShortcuts() {
  addEventListener("keydown", (event) => {
    const isTyping = event.target.matches("select, input:not([type=checkbox])");
    if (event.defaultPrevented || isTyping || event.ctrlKey || event.metaKey || event.altKey) return;
    if (runShortcut(event.key.length === 1 ? event.key.toLowerCase() : event.key, event.target)) event.preventDefault();
  });
}
