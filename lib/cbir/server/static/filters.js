// The conditions of `where`: a chip for each, and a form that adds one.

import { fetchJson } from "./api.js";
import { createButton, createElement, createIconButton } from "./dom.js";
import { createName } from "./format.js";
import { refineState } from "./state.js";

const EQUALITY = { "=": "is", "!=": "is not" };
const OPERATORS_BY_KIND = {
  text: { ...EQUALITY, "~": "contains" },
  boolean: EQUALITY,
  number: { ">=": "is at least", "<=": "is at most", ...EQUALITY },
  date: { "=": "is in", ">=": "is in or after", "<": "is before" },
};
const EXAMPLES_BY_KIND = { text: "text", boolean: "true or false", number: "1200", date: "2024-06" };

function getKind(typeName) {
  if (/^(date|timestamp)/.test(typeName)) return "date";
  return { string: "text", bool: "boolean" }[typeName] ?? "number";
}

/** Text is quoted, so that it is never read as a list or an expression. */
export function formatCondition(column, operator, value, kind = "text") {
  return `${column} ${operator} ${kind === "text" ? `'${value.replaceAll("'", "''")}'` : value.trim()}`;
}

function createChip(text, remove) {
  const button = createIconButton("close", `Remove ${text}`, { onclick: remove, "data-key": "filter" });
  return createElement("span", { class: "chip" }, createName(text), button);
}

function createForm(state, info) {
  const names = ["label", ...info.filters.filter((name) => name !== "label")];
  const column = createElement("select", { "aria-label": "Column" }, names.map((name) => createElement("option", { value: name }, name)));
  const operator = createElement("select", { "aria-label": "Operator" });
  const value = createElement("input", { "aria-label": "Value", required: true, autocapitalize: "off", list: "suggestions" });
  const suggestions = createElement("datalist", { id: "suggestions" });
  const getColumnKind = () => getKind(info.columns[column.value]);

  function updateOperators() {
    const operators = Object.entries(OPERATORS_BY_KIND[getColumnKind()]);
    operator.replaceChildren(...operators.map(([symbol, text]) => createElement("option", { value: symbol }, text)));
    value.placeholder = column.value === "file_size" ? "2.5MB" : EXAMPLES_BY_KIND[getColumnKind()];
  }

  /** Labels are compared exactly, so those that contain the typed text are offered. */
  async function suggestLabels() {
    const { labels = [] } = column.value === "label" ? await fetchJson("labels", { contains: value.value }).catch(() => ({})) : {};
    suggestions.replaceChildren(...labels.map(({ label }) => createElement("option", { value: label })));
  }

  function addCondition(event) {
    event.preventDefault();
    const condition = formatCondition(column.value, operator.value, value.value, getColumnKind());
    refineState({ where: [...new Set([...state.where, condition])], count: null });
  }

  column.addEventListener("change", updateOperators);
  for (const type of ["focus", "input"]) value.addEventListener(type, suggestLabels);
  updateOperators();
  const submit = createElement("button", { class: "button primary", "data-key": "filter" }, "Apply");
  value.dataset.key = "filter";
  return createElement("form", { class: "filter-form", hidden: true, onsubmit: addCondition }, column, operator, value, suggestions, submit);
}

export function createFilterBar(state, info) {
  const form = createForm(state, info);

  function toggleForm() {
    form.hidden = !form.hidden;
    button.ariaExpanded = String(!form.hidden);
    (form.hidden ? button : form.querySelector("input")).focus();
  }

  const button = createButton("Filter", toggleForm, { icon: "filter", id: "filter-button", "aria-expanded": "false", "data-key": "filter" });
  form.addEventListener("keydown", (event) => event.key === "Escape" && toggleForm());
  const chips = state.where.map((condition) =>
    createChip(condition, () => refineState({ where: state.where.filter((each) => each !== condition), count: null })),
  );
  const clusterChip = state.cluster && createChip(`cluster ${state.cluster}`, () => refineState({ cluster: null, count: null }));
  return createElement("div", { class: "filter-bar" }, button, clusterChip, chips, form);
}
