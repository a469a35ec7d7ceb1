// DOM helpers. Strings are inserted only as text nodes, never as markup.

const $ = (selector) => document.querySelector(selector);

// Control characters are escaped, as in the terminal, so that they cannot hide or reorder text.
const CONTROL_CHARACTERS = /[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;
function escapeControlCharacters(text) {
  return text.replace(CONTROL_CHARACTERS, (character) => {
    const code = character.charCodeAt(0);
    if (code === 13) return "\\r";
    return (code < 256 ? "\\x" : "\\u") + code.toString(16).padStart(2, "0");
  });
}

function toNodes(children) {
  const definedChildren = children.flat(Infinity).filter((child) => child != null && child !== false);
  return definedChildren.map((child) => (child instanceof Node ? child : escapeControlCharacters(String(child))));
}

/** Returns a new element, as in `createElement("td.number", { title }, child)`. The properties object is optional. */
function createElement(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes.filter(Boolean));
  if (children[0]?.constructor === Object) {
    const { style, ...properties } = children.shift();
    Object.assign(element, properties);
    for (const [name, value] of Object.entries(style ?? {})) element.style.setProperty(name, value);
  }
  return setChildren(element, children);
}

function setChildren(element, ...children) {
  element.replaceChildren();
  for (const node of toNodes(children)) element.append(node);
  return element;
}

/** Renders `build()` into `element` only if `content` has changed, so that a live page keeps its focus and selection. */
function renderIfChanged(element, content, build) {
  const signature = JSON.stringify(content);
  if (element.signature !== signature) setChildrenPreservingFocus(element, build());
  element.signature = signature;
}

/** Replaces the children of `element`, and moves the focus to the new control with the same `name`. */
function setChildrenPreservingFocus(element, ...children) {
  const name = element.contains(document.activeElement) && document.activeElement.name;
  setChildren(element, children);
  if (name)
    [...element.querySelectorAll("[name]")].find((control) => control.name === name)?.focus({ preventScroll: true });
}

const formatValue = (value) => (typeof value === "string" ? value : JSON.stringify(value, null, 2));
const computeMean = (values) => (values.length ? values.reduce((sum, value) => sum + value, 0) / values.length : null);
const renderSwatch = (color) => createElement("i.swatch", { style: { background: color } });
const getCssVariable = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();
const getPaletteColor = (index) => getCssVariable(`--series-${index % 8}`);

/** Returns a button that replaces itself with the result of `build`. */
function renderExpandButton(label, build) {
  const onclick = ({ target }) => {
    const expandedElement = createElement("span.unfolded", { tabIndex: -1 }, build());
    target.replaceWith(expandedElement);
    expandedElement.focus({ preventScroll: true }); // otherwise the tab order would restart at the top
  };
  return createElement("button.link.unfold", { onclick }, label);
}

function showTooltip(x, y, ...children) {
  const tip = setChildren($("#tip"), children);
  tip.hidden = false;
  const { width, height } = tip.getBoundingClientRect();
  tip.style.left = `${Math.max(4, x + width + 24 > innerWidth ? x - width - 14 : x + 14)}px`;
  tip.style.top = `${Math.max(4, Math.min(y + 14, innerHeight - height - 4))}px`;
}

function hideTooltip() {
  $("#tip").hidden = true;
}

function debounce(action, milliseconds = 200) {
  let timer;
  return () => {
    clearTimeout(timer);
    timer = setTimeout(action, milliseconds);
  };
}
