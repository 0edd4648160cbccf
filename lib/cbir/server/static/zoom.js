// Zoom and pan. All the panes of one `Zoom` show the same part of their pictures.

import { createElement, createIconButton, createMessage } from "./dom.js";
import { escapeUnprintable } from "./format.js";
import { clamp, DIRECTIONS } from "./geometry.js";
import { fetchPicture, findCachedThumbnail } from "./thumbnails.js";

const MAX_SCALE = 32;
const STEP_FACTOR = 1.6;
const PAN_STEP = 0.15; // of the visible part
const FULL_SIDE = 4096;

export class Zoom {
  #scale = 1; // relative to the size that fits
  #centre = [0.5, 0.5]; // in fractions of the picture
  #drawFunctions = [];
  #signal;

  /** Aborting `signal` cancels the downloads of the panes, and frees their pictures. */
  constructor(signal) {
    this.#signal = signal;
  }

  /** `anchor` is the point of the picture that stays where it is. */
  scaleBy(factor, anchor = this.#centre) {
    const scale = clamp(this.#scale * factor, 1, MAX_SCALE);
    const centre = this.#centre.map((value, i) => anchor[i] + ((value - anchor[i]) * this.#scale) / scale);
    this.#scale = scale;
    this.#moveTo(centre);
  }

  #moveTo(centre) {
    const margin = 0.5 / this.#scale;
    this.#centre = centre.map((value) => clamp(value, margin, 1 - margin));
    for (const draw of this.#drawFunctions) draw();
  }

  /** Return whether `event` was one of the keys for zooming or panning. */
  handleKey({ key, shiftKey }) {
    const factor = { "+": STEP_FACTOR, "=": STEP_FACTOR, "-": 1 / STEP_FACTOR, 0: 0 }[key];
    const direction = shiftKey && DIRECTIONS[key];
    if (factor !== undefined) this.scaleBy(factor);
    if (direction) this.#moveTo(this.#centre.map((value, i) => value + (direction[i] * PAN_STEP) / this.#scale));
    return factor !== undefined || Boolean(direction);
  }

  createControls() {
    const level = createElement("button", { class: "zoom-level", title: "Fit", onclick: () => this.scaleBy(0) }, "Fit");
    this.#drawFunctions.push(() => (level.textContent = this.#scale === 1 ? "Fit" : `${this.#scale.toFixed(1)}×`));
    return createElement(
      "div",
      { class: "zoom-controls" },
      createIconButton("minus", "Zoom out", { onclick: () => this.scaleBy(1 / STEP_FACTOR) }),
      level,
      createIconButton("plus", "Zoom in", { onclick: () => this.scaleBy(STEP_FACTOR) }),
    );
  }

  /** Return a pane for the indexed `path` with `overlay` on it, or for its difference to `other`. */
  createPane(path, { other, overlay } = {}) {
    const image = createElement("img", { alt: other ? "The difference" : escapeUnprintable(path), draggable: "false" });
    const content = createElement("div", { class: "pane-content", hidden: true }, image, overlay);
    const pane = createElement("div", { class: "pane", "aria-busy": "true" }, content);
    const draw = () => {
      if (!image.naturalWidth) return;
      const fitScale = Math.min(pane.clientWidth / image.naturalWidth, pane.clientHeight / image.naturalHeight);
      const [width, height] = [image.naturalWidth, image.naturalHeight].map((side) => side * fitScale * this.#scale);
      const [left, top] = [[width, pane.clientWidth], [height, pane.clientHeight]].map(([side, paneSide], i) =>
        side > paneSide ? clamp(paneSide / 2 - this.#centre[i] * side, paneSide - side, 0) : (paneSide - side) / 2,
      );
      Object.assign(content.style, { width: `${width}px`, height: `${height}px`, translate: `${left}px ${top}px` });
      content.hidden = false;
      pane.classList.toggle("zoomed", this.#scale > 1);
    };
    this.#drawFunctions.push(draw);
    image.addEventListener("load", draw);
    const observer = new ResizeObserver(draw);
    observer.observe(pane);
    this.#signal.addEventListener("abort", () => observer.disconnect());
    this.#listenForPointers(pane, content);
    this.#loadPicture(pane, image, path, other);
    return pane;
  }

  async #loadPicture(pane, image, path, other) {
    const signal = this.#signal;
    const thumbnail = !other && findCachedThumbnail(path);
    if (thumbnail) image.src = thumbnail.url;
    try {
      const request = other ? ["difference", { path, other }] : ["thumbnail", { path, size: FULL_SIDE }];
      const { url, isOriginal } = await fetchPicture(...request, { signal });
      signal.addEventListener("abort", () => URL.revokeObjectURL(url));
      image.src = url;
      if (!isOriginal) pane.append(createElement("span", { class: "badge unavailable" }, "Original unavailable: this is the index's small copy"));
    } catch (error) {
      if (!signal.aborted) pane.replaceChildren(createMessage("warning", "No picture", error.message));
    }
    pane.removeAttribute("aria-busy");
  }

  #listenForPointers(pane, content) {
    const pointsById = new Map();
    const getAnchor = ({ clientX, clientY }) => {
      const { left, top, width, height } = content.getBoundingClientRect();
      return width ? [(clientX - left) / width, (clientY - top) / height] : this.#centre;
    };
    const measureSpread = () => {
      const [first, second] = pointsById.values();
      return second ? Math.hypot(first.clientX - second.clientX, first.clientY - second.clientY) : 0;
    };
    pane.addEventListener("wheel", (event) => {
      event.preventDefault();
      this.scaleBy(Math.exp(clamp(-event.deltaY / 250, -0.4, 0.4)), getAnchor(event));
    }, { passive: false });
    pane.addEventListener("dblclick", (event) => this.scaleBy(this.#scale > 1 ? 0 : 3, getAnchor(event)));
    pane.addEventListener("pointerdown", (event) => {
      pane.setPointerCapture(event.pointerId);
      pointsById.set(event.pointerId, event);
    });
    pane.addEventListener("pointermove", (event) => {
      const previous = pointsById.get(event.pointerId);
      if (!previous) return;
      const [previousSpread, from, to] = [measureSpread(), getAnchor(previous), getAnchor(event)];
      pointsById.set(event.pointerId, event);
      this.#moveTo(this.#centre.map((value, i) => value + (from[i] - to[i]) / pointsById.size));
      if (previousSpread) this.scaleBy(measureSpread() / previousSpread);
    });
    pane.addEventListener("lostpointercapture", (event) => pointsById.delete(event.pointerId));
  }
}
