// The query's picture, on which a region is drawn with a pointer or with the keyboard.

import { createOutline } from "./cards.js";
import { createButton, createElement } from "./dom.js";
import { clamp, DIRECTIONS } from "./geometry.js";
import { refineState } from "./state.js";

const MIN_DRAG_PIXELS = 8; // on the screen; less is a click
const KEY_STEP = 0.04; // of a side

function parseCrop(crop) {
  const box = crop?.split(",").map(Number);
  return box?.length === 4 && box.every(Number.isFinite) ? box : null;
}

/**
 * Return the `elements` for the picture at `url`, whose full size is `size`, with the region `crop`.
 * `showMatchBox` outlines the part that a match shares, or with null the region again.
 */
export function createRegionPicker(url, size, crop) {
  const sides = [size.width, size.height];
  const image = createElement("img", { src: url, alt: "The query", draggable: "false" });
  const area = createElement("div", { class: "query-picture", tabindex: "-1" }, image);
  const hint = createElement("p", { class: "hint" });
  let box = parseCrop(crop);
  let start = null;
  area.style.setProperty("--ratio", size.width / size.height);

  function drawBox(shownBox, isMatch = false) {
    area.classList.toggle("match", isMatch);
    area.replaceChildren(image, shownBox ? createOutline(size, shownBox) : "");
  }

  function setSelecting(isSelecting) {
    area.classList.toggle("selecting", isSelecting);
    selectButton.ariaPressed = String(isSelecting);
    const keys = matchMedia("(hover: hover)").matches ? " Or use the arrow keys, with Shift to resize, then Enter." : "";
    hint.textContent = isSelecting ? `Drag over the part to search for.${keys}` : "";
    box = parseCrop(crop) ?? (isSelecting ? [0.25, 0.25, 0.75, 0.75].map((share, i) => share * sides[i % 2]) : null);
    drawBox(box);
    if (isSelecting) area.focus({ preventScroll: true });
  }

  function applyBox() {
    const rounded = box.map((value, i) => (i < 2 ? Math.floor(value) : Math.min(Math.ceil(value), sides[i % 2])));
    setSelecting(false);
    drawBox(rounded);
    selectButton.focus({ preventScroll: true });
    refineState({ crop: rounded.join(","), count: null });
  }

  function getPoint({ clientX, clientY }) {
    const { left, top, width, height } = area.getBoundingClientRect();
    return [(clientX - left) / width, (clientY - top) / height].map((share, i) => clamp(share, 0, 1) * sides[i]);
  }

  area.addEventListener("pointerdown", (event) => {
    // A finger scrolls the page, unless the button was pressed.
    if (event.button || (event.pointerType === "touch" && !area.classList.contains("selecting"))) return;
    area.setPointerCapture(event.pointerId);
    start = getPoint(event);
    box = [...start, ...start];
  });
  area.addEventListener("pointermove", (event) => {
    if (!start) return;
    const end = getPoint(event);
    box = [Math.min, Math.max].flatMap((select) => start.map((value, i) => select(value, end[i])));
    drawBox(box);
  });
  area.addEventListener("lostpointercapture", () => {
    if (!start) return;
    const minSide = (MIN_DRAG_PIXELS * size.width) / area.clientWidth;
    start = null;
    if (Math.min(box[2] - box[0], box[3] - box[1]) >= minSide) applyBox();
    else setSelecting(area.classList.contains("selecting"));
  });
  area.addEventListener("keydown", (event) => {
    if (!area.classList.contains("selecting")) return;
    if (event.key === "Enter") {
      applyBox();
    } else if (event.key === "Escape") {
      setSelecting(false);
      selectButton.focus();
    } else if (event.key in DIRECTIONS) {
      DIRECTIONS[event.key].forEach((direction, i) => {
        const step = KEY_STEP * sides[i];
        const minShift = event.shiftKey ? box[i] + step - box[i + 2] : -box[i];
        const shift = clamp(direction * step, minShift, sides[i] - box[i + 2]);
        box[i + 2] += shift;
        if (!event.shiftKey) box[i] += shift;
      });
      drawBox(box);
    } else {
      return;
    }
    event.preventDefault();
  });

  const selectButton = createButton("Select a region", () => setSelecting(!area.classList.contains("selecting")), { icon: "crop", "data-key": "region" });
  const clearButton = crop && createButton("Whole picture", () => refineState({ crop: null, count: null }), { "data-key": "region" });
  setSelecting(false);
  return {
    elements: [area, createElement("div", { class: "actions" }, selectButton, clearButton), hint],
    showMatchBox: (matchBox) => drawBox(matchBox ?? box, Boolean(matchBox)),
  };
}
