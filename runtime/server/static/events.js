/** @file The client of the server's event stream. Every connection starts with a snapshot of the current state. */

import { fetchResource, probeServer } from "./api.js";
import { handleInboxEvent } from "./inbox.js";
import { createLoader } from "./notifications.js";
import { getRegionKey, isConnected, state, updateState, updateStateEntry } from "./state.js";

const HEARTBEAT_TIMEOUT_MS = 5000; // The server sends a heartbeat every two seconds.
const RECONNECT_DELAY_MS = 1000;
const MAX_HISTORY_LENGTH = 500;

let eventSource = null;
let timer; // the heartbeat timeout while connected, and the reconnect delay otherwise

const loadHealth = createLoader("The server's health", async () => {
  const earlierPredictions = new Map(state.predictions);
  const [health, session] = await Promise.all([fetchResource("healthz"), fetchResource("session")]);
  const activeKeys = new Set();
  for (const camera of health.cameras) {
    for (const region of camera.regions) {
      if (region.prediction) activeKeys.add(getRegionKey(camera.name, region.name));
    }
  }
  // The server discards a prediction when its camera fails or its region moves. Discard those here too, but keep
  // the predictions that arrived during the request.
  const predictions = [...state.predictions].filter(
    ([key, prediction]) => activeKeys.has(key) || earlierPredictions.get(key) !== prediction,
  );
  updateState({ health, session, cameras: health.cameras, predictions: new Map(predictions) });
});

const loadClasses = createLoader("The classes", async () => {
  const [contents, identities, thumbnails, history] = await Promise.all([
    fetchResource("v1/classes"),
    fetchResource("v1/ids"),
    fetchResource("v1/thumbnails"),
    fetchResource("v1/history", { last: MAX_HISTORY_LENGTH }),
  ]);
  updateState({ contents, identities, thumbnails: new Map(Object.entries(thumbnails)), history });
});

function handleHeartbeat({ time }) {
  updateState(isConnected() ? { serverTime: time } : { serverTime: time, connectionStatus: "connected" });
}

const EVENT_HANDLERS = {
  heartbeat: handleHeartbeat,
  prediction: (data) => updateStateEntry("predictions", getRegionKey(data.camera, data.region), data),
  counts: (data) => updateStateEntry("counts", getRegionKey(data.camera, data.region), data),
  objects: (data) => updateStateEntry("objects", data.camera, data),
  inbox: handleInboxEvent,
  classes: loadClasses,
  camera: loadHealth,
  bundle: loadHealth,
  state: loadHealth,
};

function closeStream(connectionStatus) {
  clearTimeout(timer);
  eventSource?.close();
  updateState({
    connectionStatus,
    localPrediction: null,
    predictions: new Map(),
    counts: new Map(),
    objects: new Map(),
  });
}

function handleDisconnect() {
  closeStream("disconnected");
  timer = setTimeout(() => {
    // EventSource does not expose the HTTP status. A plain request detects a 401, which opens the sign-in form.
    probeServer("session").catch(() => {});
    openStream();
  }, RECONNECT_DELAY_MS);
}

function resetHeartbeatTimeout() {
  clearTimeout(timer);
  timer = setTimeout(handleDisconnect, HEARTBEAT_TIMEOUT_MS);
}

function openStream() {
  closeStream(state.connectionStatus === "disconnected" ? "disconnected" : "connecting");
  if (document.hidden) return; // A browser allows only six connections to one server, so a hidden tab holds none.
  updateState({ connectionId: state.connectionId + 1 });
  eventSource = new EventSource("v1/events");
  eventSource.onerror = handleDisconnect;
  for (const [eventType, handleEvent] of Object.entries(EVENT_HANDLERS)) {
    eventSource.addEventListener(eventType, ({ data }) => {
      resetHeartbeatTimeout();
      handleEvent(JSON.parse(data));
    });
  }
  resetHeartbeatTimeout();
}

/** Connect to the event stream, and reconnect after a failure or when the tab becomes visible. */
export function initializeEvents() {
  document.onvisibilitychange = openStream;
  openStream();
}
