/** @file The application state. Each view subscribes to the fields that it renders. */

// These two source ids are not valid camera names, so they cannot collide with one.
export const WEBCAM_SOURCE = "<webcam>";
export const FILE_SOURCE = "<file>";
/** The label of negative examples, which the page calls "None of these". */
export const NEGATIVE_LABEL = null;

export const state = {
  connectionStatus: "connecting", // "connecting", "connected" or "disconnected"
  connectionId: 0, // Object ids are only valid within one connection.
  serverTime: 0, // Unix time of the last heartbeat, in seconds
  session: null, // the response of GET /session
  health: null, // the response of GET /healthz
  cameras: [],
  contents: null, // the response of GET /v1/classes
  identities: { classes: [], domains: [] }, // the response of GET /v1/ids
  thumbnails: new Map(), // label -> example hash
  history: { changes: [], undo: null, redo: null },
  loadErrors: new Map(), // resource name -> error text, until a retry succeeds

  predictions: new Map(), // region key -> prediction
  counts: new Map(), // region key -> object counts
  objects: new Map(), // camera name -> the latest `objects` event

  route: new URLSearchParams(), // the URL fragment: the active tab, and the class or domain open in it
  source: undefined, // a camera name, WEBCAM_SOURCE or FILE_SOURCE
  selectedRegions: new Map(), // camera name -> region name
  draftRegions: null, // the unsaved regions, while the editor is open
  testFile: null, // the file that FILE_SOURCE shows
  localPrediction: null, // the prediction for the webcam or for testFile
  targetLabel: undefined, // the label of new examples; undefined until the user selects one
  targetDomain: "", // the domain of new examples; empty for automatic lookup
};

const subscriptions = [];

/**
 * Call `listener` after every update that sets one of `fields`.
 * @param {string[]} fields Keys of `state`.
 * @param {() => void} listener
 */
export function subscribeToState(fields, listener) {
  subscriptions.push({ fields, listener });
}

/**
 * Assign `changes` to `state`, and notify the subscribers of those fields.
 * @param {Partial<typeof state>} changes
 */
export function updateState(changes) {
  Object.assign(state, changes);
  for (const { fields, listener } of subscriptions) {
    if (!fields.some((field) => field in changes)) continue;
    try {
      listener();
    } catch (error) {
      reportError(error); // An exception in one view must not leave the others stale.
    }
  }
}

/**
 * Set one entry of the map `state[field]`, and notify the subscribers of `field`.
 * @param {string} field
 * @param {string} key
 * @param {*} value The new value, or undefined to delete the entry.
 */
export function updateStateEntry(field, key, value) {
  const map = state[field];
  if (value === undefined) {
    if (!map.delete(key)) return;
  } else {
    map.set(key, value);
  }
  updateState({ [field]: map });
}

/** Return the key of `regionName` of `cameraName` in `state.predictions` and `state.counts`. */
export function getRegionKey(cameraName, regionName) {
  return `${cameraName}/${regionName}`;
}

/** Return the status of the selected camera, or undefined if the source is the webcam or a file. */
export function getSelectedCamera() {
  return state.cameras.find(({ name }) => name === state.source);
}

/**
 * Return the status of the selected camera's selected region, which defaults to the first.
 *
 * If the selected region was deleted and several remain, the result is undefined: falling back to another region
 * would add examples from the wrong part of the frame.
 */
export function getSelectedRegion() {
  const regions = getSelectedCamera()?.regions ?? [];
  const selectedName = state.selectedRegions.get(state.source);
  if (selectedName === undefined || regions.length === 1) return regions[0];
  return regions.find(({ name }) => name === selectedName);
}

/** Return whether the event stream is connected. */
export function isConnected() {
  return state.connectionStatus === "connected";
}

/** Return whether the server is connected and the selected camera delivers frames. */
export function isCameraLive() {
  return isConnected() && Boolean(getSelectedCamera()?.online);
}

/** Return the tracked objects of the selected camera, including those that are missing from its current frame. */
export function getTrackedObjects() {
  return state.objects.get(state.source)?.objects ?? [];
}

/** Return the entry of `state.contents.classes` that has `label`, or undefined. */
export function findClass(label) {
  return state.contents?.classes.find((entry) => entry.label === label);
}

/** Return the entry of `state.contents.domains` that has `name`, or undefined. */
export function findDomain(name) {
  return state.contents?.domains.find((entry) => entry.name === name);
}

/** Return whether the change with `changeId` is in effect and can be undone. One that is not loaded yet can. */
export function canUndoChange(changeId) {
  return Boolean(changeId) && (state.history.changes.find(({ id }) => id === changeId)?.can_undo ?? true);
}

/** Return the name of the tab in the current route. */
export function getActiveTab() {
  return state.route.get("tab") ?? "live";
}

/** Return the URL fragment for the route `parameters`, such as `{ tab: "classes", class: "mug" }`. */
export function buildRouteUrl(parameters) {
  return `#${new URLSearchParams(parameters)}`;
}
