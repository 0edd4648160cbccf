// The state of the page. All of it is in the address, except the file of an upload.

const LIST_KEYS = ["where", "like", "unlike"];
const QUERY_KEYS = ["view", "indexed", "text", "upload"];
const REFINEMENT_KEYS = ["crop", "cluster", "contains", ...LIST_KEYS];
const DIALOG_KEYS = ["open", "group", "file", "mode"];

/** Encode `fields`. An array repeats its name, and a null is omitted. */
export function encodeParameters(fields) {
  const entries = Object.entries(fields).flatMap(([name, value]) => [value ?? []].flat().map((item) => [name, item]));
  return String(new URLSearchParams(entries)).replaceAll("%2F", "/").replaceAll("%2C", ",");
}

export function readState() {
  const parameters = new URLSearchParams(location.search);
  const keys = [...QUERY_KEYS, ...REFINEMENT_KEYS, "count", ...DIALOG_KEYS];
  return Object.fromEntries(
    keys.map((key) => [key, LIST_KEYS.includes(key) ? parameters.getAll(key) : parameters.get(key) || null]),
  );
}

export function formatHref(state) {
  const parameters = encodeParameters(state);
  return parameters ? `?${parameters}` : "./";
}

function selectKeys(state, keys) {
  return encodeParameters(Object.fromEntries(keys.map((key) => [key, state[key]])));
}

/** Equal for states that differ at most in how they refine one query. */
export function getQueryKey(state) {
  return selectKeys(state, QUERY_KEYS);
}

/** Equal for states that show the same list. */
export function getViewKey(state) {
  return selectKeys(state, [...QUERY_KEYS, ...REFINEMENT_KEYS]);
}

export function isSearch(state) {
  return Boolean(state.indexed || state.text || state.upload);
}

/** Go to `href`. `entry` is stored with it in the history. */
export function navigate(href, { replace = false, entry = {} } = {}) {
  history.replaceState({ ...history.state, scrollY }, "");
  if (replace) history.replaceState({ ...history.state, ...entry }, "", href);
  else history.pushState(entry, "", href);
  dispatchEvent(new Event("statechange"));
}

export function refineState(changes, options) {
  navigate(formatHref({ ...readState(), ...changes }), options);
}

/** Toggle `path` in the list `key`, which is `like` or `unlike`, and remove it from the other. */
export function toggleFeedback(key, path) {
  const state = readState();
  const [like, unlike] = [state.like, state.unlike].map((paths) => paths.filter((each) => each !== path));
  const changes = { like, unlike };
  if (!state[key].includes(path)) changes[key].push(path);
  refineState(changes);
}

/** A dialog takes one history entry, however often its content changes, so Back closes it. */
export function openDialog(changes) {
  const state = readState();
  const isOpen = Boolean(state.open || state.group);
  refineState(changes, isOpen ? { replace: true } : { entry: { isDialog: true, scrollY } });
}

export function closeDialog() {
  if (history.state?.isDialog) history.back();
  else refineState(Object.fromEntries(DIALOG_KEYS.map((key) => [key, null])), { replace: true });
}
