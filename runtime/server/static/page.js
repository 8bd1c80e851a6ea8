/** @file The entry point. It renders the status, the warnings and the tabs, and initializes every other view. */

import { initializeApi, sendChange } from "./api.js";
import { initializeClasses } from "./classes.js";
import { initializeDialogs } from "./dialogs.js";
import {
  createButton,
  createElement,
  getElement,
  installActivationFilter,
  renderList,
  setText,
  suppressClicks,
} from "./dom.js";
import { initializeEvents } from "./events.js";
import { initializeHistory } from "./history.js";
import { initializeIdentities } from "./identities.js";
import { initializeInbox } from "./inbox.js";
import { initializeLiveView } from "./live-view.js";
import { formatErrorField, formatMessage } from "./messages.js";
import { createActionHandler, initializeNotifications } from "./notifications.js";
import { initializeObjects } from "./objects.js";
import { initializeQuality } from "./quality.js";
import { initializeRegions } from "./regions.js";
import { getActiveTab, isConnected, state, subscribeToState, updateState } from "./state.js";
import { initializeTeachPanel } from "./teach-panel.js";

const TAB_NAMES = ["live", "classes", "inbox", "quality", "more"];
const DETAIL_ROUTE_PARAMETERS = ["class", "none", "domain"];

const wideScreenQuery = matchMedia("(min-width: 900px)");
const mainElement = document.querySelector("main");
const scrollPositions = new Map(); // tab name -> its scroll position when the user last left its list

function findMoveWarning(camera) {
  return camera.warnings.find(({ code }) => code === "camera_moved");
}

function createMoveWarning({ cameraName, text }) {
  const handleDismiss = createActionHandler(() => sendChange("DELETE", `v1/cameras/${cameraName}/moved`));
  const button = createButton("Dismiss", handleDismiss, { className: "small" });
  return createElement("p", { className: "warning row" }, createElement("span", {}, text), button);
}

function renderMoveWarnings() {
  const cameras = isConnected() ? state.cameras.filter(findMoveWarning) : [];
  const warnings = cameras.map((camera) => ({ cameraName: camera.name, text: formatMessage(findMoveWarning(camera)) }));
  renderList(getElement("move-warnings"), warnings, { createItem: createMoveWarning });
}

function getWarnings() {
  if (state.connectionStatus === "disconnected") {
    return ["There is no connection to the server, so nothing here is live. Reconnecting…"];
  }
  const { bundle, state_error: stateError } = state.health ?? {};
  const warnings = [
    bundle?.refused && `The update was rejected, and the old version stays in service. ${bundle.refused}`,
    stateError && `The stored examples cannot be read, so nothing can be changed. ${stateError}`,
    ...state.cameras.filter(({ error }) => error).map(formatErrorField),
    ...state.loadErrors.values(),
  ];
  return [...new Set(warnings.filter(Boolean))];
}

function getStatus() {
  if (state.connectionStatus === "disconnected") return { text: "No connection" };
  if (!isConnected() || !state.health) return { text: "Connecting" };
  const failingCameras = state.cameras.filter(({ error }) => error).map(({ name }) => name);
  if (failingCameras.length) return { text: `Camera error: ${failingCameras.join(", ")}` };
  const movedCameras = state.cameras.filter(findMoveWarning).map(({ name }) => name);
  if (movedCameras.length) return { text: `Camera moved: ${movedCameras.join(", ")}` };
  if (getWarnings().length) return { text: "Needs attention" };
  return { text: state.health.read_only ? "Read-only" : "Running", isHealthy: true };
}

function renderStatus() {
  const { text, isHealthy = false } = getStatus();
  setText(getElement("status"), text);
  getElement("status").classList.toggle("success", isHealthy);
  renderList(getElement("warnings"), getWarnings(), {
    createItem: (warning) => createElement("p", { className: "warning" }, warning),
  });
  if (!state.health) return;
  const { bundle, read_only: isReadOnly } = state.health;
  document.title = `${bundle.name} · cil`;
  setText(getElement("bundle-name"), bundle.name);
  document.body.classList.toggle("read-only", isReadOnly);
  getElement("tab-inbox").hidden = state.cameras.length === 0;
}

function isDetailRoute() {
  return DETAIL_ROUTE_PARAMETERS.some((parameter) => state.route.has(parameter));
}

function renderTabs() {
  let openTab = TAB_NAMES.includes(getActiveTab()) ? getActiveTab() : "live";
  if (openTab === "live" && wideScreenQuery.matches) openTab = "classes"; // A wide screen always shows the live view.
  const isDetailOpen = isDetailRoute();
  document.body.dataset.tab = openTab;
  for (const name of TAB_NAMES) getElement(`tab-${name}`).ariaCurrent = name === openTab ? "page" : null;
  for (const panel of getElement("panels").children) panel.hidden = panel.id !== (isDetailOpen ? "detail" : openTab);

  // The focused link may be in the panel that was just hidden.
  const isFocusLost = document.activeElement === document.body || !document.activeElement.checkVisibility();
  if (state.contents && isFocusLost)
    getElement(isDetailOpen ? "back" : `tab-${openTab}`).focus({ preventScroll: true });
}

function handleRouteChange() {
  const wasDetailOpen = isDetailRoute();
  if (!wasDetailOpen) scrollPositions.set(document.body.dataset.tab, scrollY);
  updateState({ route: new URLSearchParams(location.hash.slice(1)) });
  const tabs = getElement("tabs");
  const listPosition = wasDetailOpen && !isDetailRoute() && scrollPositions.get(document.body.dataset.tab);
  if (listPosition) scrollTo(0, listPosition);
  else if (!wideScreenQuery.matches) scrollTo(0, 0);
  else if (tabs.getBoundingClientRect().top < 0) tabs.scrollIntoView({ block: "center" });
}

function initializeLayout() {
  subscribeToState(["connectionStatus", "health", "cameras", "loadErrors"], renderStatus);
  subscribeToState(["connectionStatus", "cameras"], renderMoveWarnings);
  subscribeToState(["route"], renderTabs);
  subscribeToState(["health", "contents"], () => {
    mainElement.inert = !(state.health && state.contents);
  });
  // Resizing the warnings or the teach panel shifts all the controls below them.
  const warningObserver = new ResizeObserver(() => suppressClicks(mainElement));
  for (const id of ["warnings", "move-warnings"]) warningObserver.observe(getElement(id));
  new ResizeObserver(() => suppressClicks(getElement("panels"))).observe(getElement("teach-panel"));
  wideScreenQuery.onchange = renderTabs;
  history.scrollRestoration = "manual"; // The browser would scroll before the panel is rendered.
  window.onhashchange = handleRouteChange;
}

installActivationFilter();
initializeNotifications();
initializeApi();
initializeIdentities();
initializeDialogs();
initializeLiveView();
initializeRegions();
initializeObjects();
initializeTeachPanel();
initializeClasses();
initializeInbox();
initializeQuality();
initializeHistory();
initializeLayout();
handleRouteChange();
initializeEvents();
