/** @file DOM utilities. Strings only become text nodes, so a label is never parsed as HTML. */

const CLICK_GUARD_MS = 400;
const INTERACTION_TIMEOUT_MS = 4000;
const DEFAULT_PAGE_SIZE = 48;
const FOCUSABLE_SELECTOR = "button, a[href], input";

const clickGuardTimers = new WeakMap();

/** Return the element that has `id`. */
export function getElement(id) {
  return document.getElementById(id);
}

/**
 * Create an element.
 * @param {string} tag
 * @param {object} [properties] DOM properties to assign.
 * @param {...*} children Nodes and strings to append. Falsy values are skipped.
 * @returns {HTMLElement}
 */
export function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.filter(Boolean));
  return element;
}

/** Create a button with `content`, the click handler `onclick` and additional DOM `properties`. */
export function createButton(content, onclick, properties = {}) {
  return createElement("button", { type: "button", onclick, ...properties }, content);
}

/** Create a lazily loaded thumbnail of the image at the URL `src`, with the alternative text `alt`. */
export function createThumbnail(src, alt = "") {
  return createElement("img", { className: "thumbnail", loading: "lazy", alt, src });
}

/** Create the text block of a list entry or a card: `title` in bold, above an optional `caption`. */
export function createTitleBlock(title, caption) {
  const captionElement = caption !== undefined && createElement("small", {}, caption);
  return createElement("span", {}, createElement("b", {}, title), captionElement);
}

/** Set the `text` of `element` only if it differs, because a live region announces every assignment. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** Set whether `element` accepts clicks. This uses `aria-disabled`, because `disabled` drops the keyboard focus. */
export function setEnabled(element, isEnabled) {
  element.ariaDisabled = !isEnabled;
}

/** Return the files selected in the file `input`, and reset it so that the same selection fires `change` again. */
export function takeSelectedFiles(input) {
  const files = [...input.files];
  input.value = "";
  return files;
}

/** Ignore clicks on `element` for `CLICK_GUARD_MS`, because a click just after a change targets the old content. */
export function suppressClicks(element) {
  element.classList.add("click-guard");
  clearTimeout(clickGuardTimers.get(element));
  const timer = setTimeout(() => element.classList.remove("click-guard"), CLICK_GUARD_MS);
  clickGuardTimers.set(element, timer);
}

/** Focus `element` if it is a control, otherwise its first control, otherwise `element` as a plain container. */
export function focusFirstControl(element) {
  let control = element.matches(FOCUSABLE_SELECTOR) ? element : element.querySelector(FOCUSABLE_SELECTOR);
  if (!control) {
    element.tabIndex = -1;
    control = element;
  }
  control.focus({ preventScroll: true });
}

/**
 * @typedef {object} ListRenderer
 * @property {(item: *) => *} [getKey] Returns an item's JSON-serializable identity. The default is the item itself.
 * @property {(item: *) => HTMLElement} createItem Creates the element for a new key.
 * @property {(element: HTMLElement, item: *) => void} [updateItem] Runs for every item on every render.
 */

/**
 * Reconcile the children of `parent` with `items`, reusing the element of each item whose key is unchanged.
 *
 * If the focused item is removed, the focus moves to the item that now has its index.
 * @param {HTMLElement} parent
 * @param {Array} items
 * @param {ListRenderer} renderer
 */
export function renderList(parent, items, { getKey = (item) => item, createItem, updateItem }) {
  const oldChildren = [...parent.children];
  const unusedChildren = new Map(oldChildren.map((child) => [child.dataset.key, child]));
  const focusedElement = document.activeElement;
  const focusedIndex = oldChildren.findIndex((child) => child.contains(focusedElement));

  const newChildren = items.map((item) => {
    const key = JSON.stringify(getKey(item));
    const element = unusedChildren.get(key) ?? createItem(item);
    element.dataset.key = key;
    unusedChildren.delete(key);
    updateItem?.(element, item);
    return element;
  });
  for (const child of unusedChildren.values()) child.remove();
  for (const [index, child] of newChildren.entries()) {
    if (parent.children[index] !== child) parent.insertBefore(child, parent.children[index]);
  }

  if (oldChildren.some((child, index) => child !== newChildren[index])) suppressClicks(parent);
  if (focusedIndex >= 0 && document.activeElement === document.body) {
    const replacement = newChildren[focusedIndex] ?? newChildren.at(-1) ?? parent;
    focusFirstControl(focusedElement.isConnected ? focusedElement : replacement);
  }
}

/** A list that renders one page of items at a time, followed by a "Show more" button. */
export class PagedList {
  #parent;
  #renderer;
  #pageSize;
  #visibleCount;
  #moreButton;
  #items = [];

  /**
   * @param {HTMLElement} parent The container of the items.
   * @param {ListRenderer & {pageSize?: number}} options
   */
  constructor(parent, { pageSize = DEFAULT_PAGE_SIZE, ...renderer }) {
    this.#parent = parent;
    this.#renderer = renderer;
    this.#pageSize = pageSize;
    this.#visibleCount = pageSize;
    this.#moreButton = createButton("", () => this.#showNextPage(), { className: "show-more", hidden: true });
    parent.after(this.#moreButton);
  }

  /** Render `items`. With `resetPaging`, collapse the list to its first page. */
  setItems(items, { resetPaging = false } = {}) {
    this.#items = items;
    if (resetPaging) this.#visibleCount = this.#pageSize;
    renderList(this.#parent, items.slice(0, this.#visibleCount), this.#renderer);
    const hiddenCount = items.length - this.#visibleCount;
    this.#moreButton.hidden = hiddenCount <= 0;
    this.#moreButton.textContent = `Show more (${hiddenCount.toLocaleString("en")} left)`;
  }

  #showNextPage() {
    const firstNewIndex = this.#visibleCount;
    this.#visibleCount += this.#pageSize;
    this.setItems(this.#items);
    focusFirstControl(this.#parent.children[firstNewIndex]);
  }
}

/**
 * Track whether the user is about to activate a control inside `element`.
 *
 * A resting pointer or focus does not count: both stay on a control indefinitely after it was used.
 * @param {HTMLElement} element
 * @returns {() => boolean} A predicate: `element` has had pointer or keyboard input within `INTERACTION_TIMEOUT_MS`.
 */
export function trackInteraction(element) {
  let lastInputTime = -Infinity;
  for (const eventType of ["pointermove", "pointerdown", "keydown", "keyup"]) {
    element.addEventListener(eventType, () => {
      lastInputTime = performance.now();
    });
  }
  element.addEventListener("pointerleave", ({ pointerType }) => {
    if (pointerType === "mouse") lastInputTime = -Infinity;
  });
  return () => performance.now() - lastInputTime < INTERACTION_TIMEOUT_MS;
}

/** Cancel the second click of a double click, auto-repeated Enter keys, and clicks on `aria-disabled` controls. */
export function installActivationFilter() {
  function filterEvent(event) {
    const control = event.target.closest?.("button, a, label, [type=checkbox]");
    if (!control) return;
    const isIgnoredClick = event.type === "click" && (event.detail > 1 || control.ariaDisabled === "true");
    const isRepeatedEnter = event.repeat && event.key === "Enter";
    if (!isIgnoredClick && !isRepeatedEnter) return;
    event.preventDefault();
    event.stopPropagation();
  }
  document.addEventListener("click", filterEvent, { capture: true });
  document.addEventListener("keydown", filterEvent, { capture: true });
}
