/** @file The notification bar, and the wrappers that report the failures of click handlers and background loads. */

import { createButton, createElement, getElement, suppressClicks } from "./dom.js";
import { state, subscribeToState, updateStateEntry } from "./state.js";

const MIN_DISPLAY_MS = 6000;
const DISPLAY_MS_PER_CHARACTER = 60;

const notification = getElement("notification");
const notificationText = getElement("notification-text");
let hideTimer;
let currentReport = null; // The notification on display, if it must outlast its replacement.

function getDisplayDuration(element) {
  return MIN_DISPLAY_MS + DISPLAY_MS_PER_CHARACTER * element.textContent.length;
}

/** Move the report on display to the list above the bar, so that a concurrent operation cannot erase it unread. */
function keepCurrentReport() {
  if (!currentReport) return;
  const text = createElement("div", { className: "notification-text" }, ...notificationText.childNodes);
  const report = createElement("div", { className: `notification ${currentReport.kind}` }, text);
  report.append(createButton("×", () => report.remove(), { className: "close-button", ariaLabel: "Close the report" }));
  getElement("kept-reports").append(report);
  if (currentReport.hasTimeout) setTimeout(() => report.remove(), getDisplayDuration(text));
}

function showNotification(kind, [headline, ...details], { isReport = false, hasTimeout = true } = {}) {
  clearTimeout(hideTimer);
  keepCurrentReport();
  currentReport = isReport ? { kind, hasTimeout } : null;
  notification.className = `notification ${kind}`;
  const paragraphs = details
    .filter(Boolean)
    .map((line) => (line instanceof Node ? line : createElement("p", {}, line)));
  notificationText.replaceChildren(createElement("b", {}, headline), ...paragraphs);
  if (hasTimeout) hideTimer = setTimeout(hideWhenIdle, getDisplayDuration(notificationText));
}

function hideWhenIdle() {
  const isBeingRead = matchMedia("(hover: hover)").matches && notification.matches(":hover, :has(:focus-visible)");
  if (isBeingRead) hideTimer = setTimeout(hideWhenIdle, MIN_DISPLAY_MS);
  else hideNotification();
}

function hideNotification() {
  currentReport = null;
  notification.className = "notification";
  notificationText.replaceChildren();
}

/** Show the result of an operation. The first of `lines` is the headline. The others are strings, nodes or falsy. */
export function showSuccess(...lines) {
  showNotification("success", lines);
}

/**
 * Show the result of an upload. A later notification does not replace it.
 * @param {Array} lines As for `showSuccess`.
 * @param {boolean} hasSkippedFiles Whether `lines` name skipped files. The report then stays until it is closed.
 */
export function showUploadReport(lines, hasSkippedFiles) {
  showNotification("success", lines, { isReport: true, hasTimeout: !hasSkippedFiles });
}

/** Show the message of `error`. It outlasts the notifications of other operations, but not the user's next action. */
export function showError(error) {
  showNotification("error", [error.message], { isReport: true });
}

/**
 * Show a progress notification, which has no timeout.
 * @param {...string} lines The headline, then the details.
 * @returns {() => void} A function that hides this notification, unless another has replaced it.
 */
export function showProgress(...lines) {
  showNotification("busy", lines, { hasTimeout: false });
  const headline = notificationText.firstChild;
  return () => {
    if (headline.isConnected) hideNotification();
  };
}

/**
 * Wrap `action` in an event handler that marks its control as busy, ignores reentrant calls, and shows any error.
 * @param {() => (void | Promise<void>)} action
 * @returns {(event: Event) => Promise<void>}
 */
export function createActionHandler(action) {
  let isRunning = false;
  return async (event) => {
    const control = event.currentTarget;
    event.preventDefault();
    if (isRunning) return;
    isRunning = true;
    control.ariaBusy = true;
    if (notification.matches(".error")) hideNotification();
    try {
      await action();
    } catch (error) {
      showError(error);
    }
    isRunning = false;
    control.ariaBusy = false;
    suppressClicks(control);
  };
}

/**
 * Wrap `loadResource` so that the calls made while it runs are coalesced into one more run.
 *
 * A failure is listed in `state.loadErrors`, and retried on every heartbeat until a run succeeds.
 * @param {string} resourceName The subject of the error text, such as "The inbox".
 * @param {() => Promise<void>} loadResource
 * @returns {() => Promise<void>}
 */
export function createLoader(resourceName, loadResource) {
  let isRunning = false;
  let isPending = false;

  async function requestLoad() {
    isPending = true;
    if (isRunning) return;
    isRunning = true;
    while (isPending) {
      isPending = false;
      try {
        await loadResource();
        updateStateEntry("loadErrors", resourceName, undefined);
      } catch (error) {
        updateStateEntry("loadErrors", resourceName, `${resourceName} cannot be loaded. ${error.message}`);
      }
    }
    isRunning = false;
  }

  subscribeToState(["serverTime"], () => {
    if (state.loadErrors.has(resourceName)) requestLoad();
  });
  return requestLoad;
}

/** Bind the close button, and reserve space so that every control can be scrolled clear of the notifications. */
export function initializeNotifications() {
  getElement("close-notification").onclick = hideNotification;
  new ResizeObserver(([{ contentRect }]) => {
    document.documentElement.style.setProperty("--notification-height", `${contentRect.height}px`);
  }).observe(getElement("notifications"));
}
