// Format names and numbers for display.

import { createElement } from "./dom.js";

// Control characters, line separators and bidirectional controls.
const UNPRINTABLE = /[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]/g;

export function escapeUnprintable(text) {
  return text.replace(UNPRINTABLE, (match) => `\\u${match.charCodeAt(0).toString(16).padStart(4, "0")}`);
}

export function createName(text, attributes = {}) {
  return createElement("bdi", attributes, escapeUnprintable(text));
}

export function getBasename(path) {
  return path.slice(path.lastIndexOf("/") + 1);
}

export function formatCount(count, noun, plural = `${noun}s`) {
  return `${count.toLocaleString("en")} ${count === 1 ? noun : plural}`;
}

export function formatBytes(byteCount) {
  const exponent = Math.min(Math.floor(Math.log10(Math.max(byteCount, 1)) / 3), 4);
  const value = Number((byteCount / 1000 ** exponent).toPrecision(3));
  return `${value} ${["bytes", "kB", "MB", "GB", "TB"][exponent]}`;
}

export function formatSize({ width, height }) {
  return `${width} × ${height}`;
}

/** Return what a verified `match` shares with its query, as short phrases. */
export function listMatchFacts(match) {
  const direction = match.rotation > 0 ? "clockwise" : "anticlockwise";
  return [
    match.inliers ? `${match.inliers} keypoints agree` : "the whole images agree",
    `the query shows ${Math.round(100 * match.coverage)}% of it`,
    match.mirrored && "mirrored",
    Math.abs(match.rotation) >= 1 && `turned ${Math.round(Math.abs(match.rotation))}° ${direction}`,
  ].filter(Boolean);
}
