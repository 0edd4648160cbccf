// Call the server. The token is never a cookie, which other ports of the host would receive.

import { encodeParameters } from "./state.js";

const TOKEN_KEY = "cbir-token";
const MAX_ATTEMPT_COUNT = 3;

export class ApiError extends Error {
  /** `status` is 0 if there was no response. */
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export function storeToken(token) {
  localStorage.setItem(TOKEN_KEY, token);
}

export function hasToken() {
  return localStorage.getItem(TOKEN_KEY) !== null;
}

/** Return the successful response of `route`. With `file` or `json`, the request is a POST. */
export async function callApi(route, parameters = {}, { file, json, signal } = {}) {
  const headers = hasToken() ? { Authorization: `Bearer ${localStorage.getItem(TOKEN_KEY)}` } : {};
  let body;
  if (file) {
    body = new FormData();
    body.set("image", file);
  } else if (json) {
    body = JSON.stringify(json);
    headers["Content-Type"] = "application/json";
  }
  const url = `api/${route}?${encodeParameters(parameters)}`;
  for (let attempt = 1; ; attempt++) {
    const response = await fetch(url, { method: body ? "POST" : "GET", headers, body, signal }).catch((error) => {
      throw signal?.aborted ? error : new ApiError("The server does not answer. Check that `cbir serve` is running.", 0);
    });
    if (response.ok) return response;
    const delaySeconds = Number(response.headers.get("Retry-After"));
    if (!delaySeconds || attempt === MAX_ATTEMPT_COUNT) {
      const { detail = response.statusText } = await response.json().catch(() => ({}));
      throw new ApiError(`${detail.replace(/^[a-z](?=[a-z]* )/, (letter) => letter.toUpperCase())}.`, response.status);
    }
    await new Promise((resolve) => setTimeout(resolve, 1000 * delaySeconds));
  }
}

export async function fetchJson(route, parameters, options) {
  return (await callApi(route, parameters, options)).json();
}

/** Return the `body` of a page of a list, and the `snapshot` that it is of. */
export async function fetchListPage(route, parameters, options) {
  const response = await callApi(route, parameters, options);
  return { body: await response.json(), snapshot: response.headers.get("Cbir-Snapshot") };
}
