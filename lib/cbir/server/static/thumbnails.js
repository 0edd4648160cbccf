// Load thumbnails as they near the viewport. They are fetched, since an <img> cannot send the token.

import { callApi } from "./api.js";
import { createElement, createIcon } from "./dom.js";
import { escapeUnprintable } from "./format.js";

export const CARD_SIDE = devicePixelRatio > 1.5 ? 560 : 384;
const MAX_CACHED_COUNT = 1000;
// A browser opens six connections to a host, and a search must not wait for one.
const MAX_CONCURRENT_COUNT = 4;

const cache = new Map();
const loadersByElement = new WeakMap();
const queue = [];
let runningCount = 0;

const observer = new IntersectionObserver(
  (entries) => {
    for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
      observer.unobserve(target);
      queue.push(target);
    }
    startLoads();
  },
  { rootMargin: "600px" },
);

function startLoads() {
  while (queue.length && runningCount < MAX_CONCURRENT_COUNT) {
    const element = queue.shift();
    if (!element.isConnected) continue;
    runningCount++;
    loadersByElement.get(element)().finally(() => {
      runningCount--;
      startLoads();
    });
  }
}

/** Return an object `url` for the picture, and whether it `isOriginal` or the index's small copy. */
export async function fetchPicture(route, parameters, options) {
  const response = await callApi(route, parameters, options);
  const url = URL.createObjectURL(await response.blob());
  return { url, isOriginal: response.headers.get("Cbir-Source") !== "index", headers: response.headers };
}

export function findCachedThumbnail(path) {
  return cache.get(`${CARD_SIDE} ${path}`);
}

/** Return a box that will show the indexed image `path`, with `children` over it. */
export function createThumbnail(path, { size = CARD_SIDE, alt = escapeUnprintable(path) } = {}, ...children) {
  const key = `${size} ${path}`;
  const element = createElement("span", { class: "thumbnail loading" }, children);

  function showPicture({ url, isOriginal }) {
    element.classList.remove("loading");
    element.prepend(createElement("img", { src: url, alt, draggable: "false" }));
    if (!isOriginal) element.append(createElement("span", { class: "badge unavailable" }, "Original unavailable"));
  }

  async function loadPicture() {
    try {
      if (!cache.has(key)) cache.set(key, await fetchPicture("thumbnail", { path, size }));
      showPicture(cache.get(key));
    } catch (error) {
      element.classList.remove("loading");
      const attributes = { class: "placeholder", role: "img", "aria-label": alt, title: error.message };
      element.prepend(createElement("span", attributes, createIcon("picture")));
    }
    if (cache.size > MAX_CACHED_COUNT) {
      const [oldestKey, { url }] = cache.entries().next().value;
      cache.delete(oldestKey);
      URL.revokeObjectURL(url);
    }
  }

  if (cache.has(key)) {
    showPicture(cache.get(key));
  } else {
    loadersByElement.set(element, loadPicture);
    observer.observe(element);
  }
  return element;
}
