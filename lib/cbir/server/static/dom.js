// Build elements. A string child always becomes a text node, so no name is parsed as markup.

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";

function populateElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name.slice(2), value);
    else if (value != null && value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...children.flat().filter(Boolean));
  return element;
}

/** An attribute whose value is a function, such as `onclick`, becomes a listener. */
export function createElement(tag, attributes = {}, ...children) {
  return populateElement(document.createElement(tag), attributes, children);
}

export function createSvgElement(tag, attributes = {}, ...children) {
  return populateElement(document.createElementNS(SVG_NAMESPACE, tag), attributes, children);
}

export function createIcon(name) {
  const attributes = { class: "icon", "aria-hidden": "true" };
  return createSvgElement("svg", attributes, createSvgElement("use", { href: `#icon-${name}` }));
}

export function createIconButton(iconName, label, attributes = {}) {
  const defaults = { type: "button", class: "icon-button", "aria-label": label, title: label };
  return createElement("button", { ...defaults, ...attributes }, createIcon(iconName));
}

export function createButton(label, onclick, { icon, isPrimary, ...attributes } = {}) {
  const defaults = { type: "button", class: isPrimary ? "button primary" : "button", onclick };
  return createElement("button", { ...defaults, ...attributes }, icon && createIcon(icon), label);
}

/** An empty state or an error, with any `actions` below it. */
export function createMessage(iconName, title, text, ...actions) {
  const isError = iconName === "warning";
  return createElement(
    "div",
    { class: isError ? "message error" : "message", role: isError && "alert" },
    createIcon(iconName),
    createElement("h2", {}, title),
    text && createElement("p", {}, text),
    createElement("div", { class: "actions" }, actions),
  );
}

/** Tell a screen reader what changed. */
export function announce(text) {
  document.getElementById("announcement").textContent = text;
}

/** Replace the children of `parent`. The focus moves to the element with the same `data-key`. */
export function replaceKeepingFocus(parent, ...children) {
  const key = parent.contains(document.activeElement) && document.activeElement.dataset.key;
  parent.replaceChildren(...children);
  if (key) parent.querySelector(`[data-key="${CSS.escape(key)}"]`)?.focus({ preventScroll: true });
}
