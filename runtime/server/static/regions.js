/** @file A camera's regions: the overlay, the selector, the editor, and the object detection switch. */

import { sendChangeForResult } from "./api.js";
import { confirmAction } from "./dialogs.js";
import { createButton, createElement, getElement, renderList, setText } from "./dom.js";
import { formatCount, formatLabel, quoteName } from "./formatting.js";
import { getRegionPrediction, isStalePrediction } from "./live-view.js";
import { formatMessage } from "./messages.js";
import { createActionHandler, showSuccess } from "./notifications.js";
import {
  getSelectedCamera,
  getSelectedRegion,
  state,
  subscribeToState,
  updateState,
  updateStateEntry,
  WEBCAM_SOURCE,
} from "./state.js";

const MAX_REGION_COUNT = 64;
const MAX_NAME_LENGTH = 64;
const MIN_SIZE_FRACTION = 0.02; // of the frame's width or height
const ARROW_DIRECTIONS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

const imageArea = getElement("image-area");
let nextDraftId = 1;
let editBase = null; // { revision, serializedRegions } when the editor was opened

function getSavedRegions() {
  return getSelectedCamera()?.regions.filter(({ box }) => box) ?? [];
}

function clampToInteger(value, minimum, maximum) {
  return Math.round(Math.min(Math.max(value, minimum), maximum));
}

/** Return the minimum [width, height] of a region in pixels, which is also the step of an arrow key. */
function getMinimumSize() {
  return getSelectedCamera().size.map((length) => Math.max(2, Math.round(MIN_SIZE_FRACTION * length)));
}

/**
 * Position an overlay on the live view. Smaller boxes are stacked on top, so that a nested box can be clicked.
 * @param {HTMLElement} element
 * @param {number[]} box `[x1, y1, x2, y2]` in pixels of the selected camera's frame.
 */
export function positionOverlay(element, box) {
  const frameSize = getSelectedCamera().size;
  const [left, top, right, bottom] = box.map((value, index) => (100 * value) / frameSize[index % 2]);
  const width = right - left;
  const height = bottom - top;
  Object.assign(element.style, {
    left: `${left}%`,
    top: `${top}%`,
    width: `${width}%`,
    height: `${height}%`,
    zIndex: Math.round(100 * 100 + 1 - width * height),
  });
}

function moveBox([x1, y1, x2, y2], deltaX, deltaY) {
  const [frameWidth, frameHeight] = getSelectedCamera().size;
  const width = Math.min(x2 - x1, frameWidth);
  const height = Math.min(y2 - y1, frameHeight);
  const left = clampToInteger(x1 + deltaX, 0, frameWidth - width);
  const top = clampToInteger(y1 + deltaY, 0, frameHeight - height);
  return [left, top, left + width, top + height];
}

function resizeBox([x1, y1, x2, y2], deltaX, deltaY) {
  const [frameWidth, frameHeight] = getSelectedCamera().size;
  const [minWidth, minHeight] = getMinimumSize();
  const right = clampToInteger(x2 + deltaX, x1 + minWidth, frameWidth);
  const bottom = clampToInteger(y2 + deltaY, y1 + minHeight, frameHeight);
  return [x1, y1, right, bottom];
}

function updateDraftRegion(region, changes) {
  Object.assign(region, changes);
  updateState({ draftRegions: state.draftRegions });
}

/** Append a draft region with `box` and an unused name. Return it, or null if the limit is reached. */
function addDraftRegion(box) {
  if (state.draftRegions.length === MAX_REGION_COUNT) return null;
  let suffix = 1;
  while (state.draftRegions.some(({ name }) => name === `region-${suffix}`)) suffix++;
  const region = { id: nextDraftId++, name: `region-${suffix}`, box };
  updateState({ draftRegions: [...state.draftRegions, region] });
  return region;
}

function getFrameCoordinates({ clientX, clientY }) {
  const { left, top, width, height } = imageArea.getBoundingClientRect();
  const fractions = [(clientX - left) / width, (clientY - top) / height];
  return getSelectedCamera().size.map((length, axis) => clampToInteger(fractions[axis] * length, 0, length));
}

function isEditable() {
  return Boolean(state.draftRegions && getSelectedCamera().size);
}

/** Move the region under the pointer, resize it by its handle, or draw a new region. */
function startDrag(downEvent) {
  if (!isEditable() || !downEvent.isPrimary) return;
  const [startX, startY] = getFrameCoordinates(downEvent);
  let region = downEvent.target.closest(".region")?.draftRegion;
  const startBox = region?.box;
  const transformBox = downEvent.target.matches(".resize-handle") ? resizeBox : moveBox;

  imageArea.setPointerCapture(downEvent.pointerId);
  imageArea.onpointermove = (moveEvent) => {
    if (!isEditable()) return;
    const [x, y] = getFrameCoordinates(moveEvent);
    if (startBox) {
      updateDraftRegion(region, { box: transformBox(startBox, x - startX, y - startY) });
      return;
    }
    const [minWidth, minHeight] = getMinimumSize();
    if (Math.abs(x - startX) < minWidth || Math.abs(y - startY) < minHeight) return;
    const box = [Math.min(startX, x), Math.min(startY, y), Math.max(startX, x), Math.max(startY, y)];
    if (region) updateDraftRegion(region, { box });
    else region = addDraftRegion(box);
  };
  imageArea.onlostpointercapture = () => {
    imageArea.onpointermove = null;
  };
}

function createDraftOverlay(region) {
  function handleKey(event) {
    const direction = ARROW_DIRECTIONS[event.key];
    if (!direction) return;
    event.preventDefault();
    const [stepX, stepY] = getMinimumSize();
    const transformBox = event.shiftKey ? resizeBox : moveBox;
    updateDraftRegion(region, { box: transformBox(region.box, direction[0] * stepX, direction[1] * stepY) });
  }
  return createElement(
    "button",
    { className: "region", onkeydown: handleKey, draftRegion: region },
    createElement("span"),
    createElement("i", { className: "resize-handle" }),
  );
}

function normalizeRegionName(text) {
  return text.trim().normalize("NFC").replace(/\s+/g, "-");
}

function createDraftRow(region) {
  const input = createElement("input", { value: region.name, maxLength: MAX_NAME_LENGTH, ariaLabel: "Region name" });
  input.oninput = () => updateDraftRegion(region, { name: normalizeRegionName(input.value) });
  const removeRegion = () => updateState({ draftRegions: state.draftRegions.filter((other) => other !== region) });
  return createElement("div", { className: "row" }, input, createButton("Remove", removeRegion));
}

function selectRegion(name) {
  updateStateEntry("selectedRegions", state.source, name);
}

function createSavedOverlay({ name }) {
  // The overlay is not a tab stop, because the selector below the image has the same buttons.
  return createButton(createElement("span"), () => selectRegion(name), { className: "region", tabIndex: -1 });
}

function updateOverlay(element, { name, box }) {
  positionOverlay(element, box);
  if (state.draftRegions) {
    setText(element.firstChild, name);
    return;
  }
  const prediction = getRegionPrediction(name);
  const isCurrent = prediction && !isStalePrediction(prediction);
  setText(element.firstChild, isCurrent ? `${name}: ${formatLabel(prediction.label, "unknown")}` : name);
  element.ariaPressed = name === getSelectedRegion()?.name;
}

function renderRegions() {
  const { draftRegions } = state;
  const camera = getSelectedCamera();
  const savedRegions = getSavedRegions();
  const hasSource = camera || state.source === WEBCAM_SOURCE || state.testFile;
  imageArea.classList.toggle("editing", Boolean(draftRegions));
  getElement("region-editor").hidden = !draftRegions;
  getElement("prediction-panel").hidden = Boolean(draftRegions) || !hasSource;
  getElement("camera-tools").hidden = !camera;
  getElement("detection-switch").ariaChecked = Boolean(camera?.find);
  const warnings = (camera?.warnings ?? []).filter(({ code }) => code !== "camera_moved"); // That has its own bar.
  setText(getElement("camera-warnings"), warnings.map(formatMessage).join(" "));
  getElement("region-conflict").hidden = !draftRegions || camera.regions_revision === editBase.revision;
  document.body.classList.toggle("editing-regions", Boolean(draftRegions));

  const overlayRegions = draftRegions ?? savedRegions.filter(({ error }) => !error);
  renderList(getElement("regions"), camera?.size ? overlayRegions : [], {
    getKey: ({ id, name }) => id ?? name,
    createItem: draftRegions ? createDraftOverlay : createSavedOverlay,
    updateItem: updateOverlay,
  });
  renderList(getElement("draft-regions"), draftRegions ?? [], { getKey: ({ id }) => id, createItem: createDraftRow });
  const selectableNames = savedRegions.length > 1 ? savedRegions.map(({ name }) => name) : [];
  renderList(getElement("region-selector"), selectableNames, {
    createItem: (name) => createButton(name, () => selectRegion(name), { className: "small" }),
    updateItem(button, name) {
      button.ariaPressed = name === getSelectedRegion()?.name;
    },
  });
}

/** Change the selected camera's layout by the request body `layout`, and return the camera's new status. */
async function saveLayout(layout) {
  const body = new Blob([JSON.stringify(layout)], { type: "application/json" });
  const status = await sendChangeForResult("PUT", `v1/cameras/${state.source}/layout`, {}, body);
  updateState({ cameras: state.cameras.map((camera) => (camera.name === status.name ? status : camera)) });
  return status;
}

function validateRegionNames(regions) {
  const names = regions.map(({ name }) => name);
  const duplicateName = names.find((name, index) => names.indexOf(name) < index);
  if (duplicateName) throw new Error(`Two regions are named ${quoteName(duplicateName)}. Give each its own name.`);
}

function serializeRegions(regions) {
  return JSON.stringify(regions.map(({ name, box }) => [name, box]));
}

function hasUnsavedRegions() {
  return Boolean(state.draftRegions) && serializeRegions(state.draftRegions) !== editBase.serializedRegions;
}

/** Resolve to whether the editor may be closed. If it has unsaved changes, the user decides. */
export async function confirmDiscardingRegions() {
  if (!hasUnsavedRegions()) return true;
  return confirmAction({
    title: "Discard the changes to the regions?",
    description: `They have not been saved for camera ${state.source}.`,
    submitText: "Discard",
  });
}

function openEditor() {
  const camera = getSelectedCamera();
  if (!camera.size) throw new Error("Regions are drawn on a frame. Wait until the camera delivers one.");
  // A move by zero brings a box inside the frame, in case the command line put it outside.
  const draftRegions = getSavedRegions().map(({ name, box }) => ({
    id: nextDraftId++,
    name,
    savedName: name,
    box: moveBox(box, 0, 0),
  }));
  editBase = { revision: camera.regions_revision, serializedRegions: serializeRegions(draftRegions) };
  updateState({ draftRegions });
  getElement("add-region").focus();
}

function closeEditor() {
  updateState({ draftRegions: null });
  getElement("edit-regions").focus();
}

async function cancelEditing() {
  if (await confirmDiscardingRegions()) closeEditor();
}

async function reloadRegions() {
  if (await confirmDiscardingRegions()) openEditor();
}

function addCenteredRegion() {
  if (!isEditable()) throw new Error("Regions are drawn on a frame. Wait until the camera delivers one.");
  const [width, height] = getSelectedCamera().size;
  const box = [0.35 * width, 0.35 * height, 0.65 * width, 0.65 * height].map(Math.round);
  if (!addDraftRegion(box)) throw new Error(`A camera can have at most ${MAX_REGION_COUNT} regions.`);
  getElement("regions").lastChild.focus();
}

/** Save `regions` unless the camera's have changed since `revision`. Return its status, or null if the user declines. */
async function saveOrResolveConflict(regions, revision) {
  const renamedRegions = regions.filter(({ name, savedName }) => savedName && savedName !== name);
  try {
    return await saveLayout({
      regions: Object.fromEntries(regions.map(({ name, box }) => [name, box])),
      renamed: Object.fromEntries(renamedRegions.map(({ name, savedName }) => [name, savedName])),
      revision,
    });
  } catch (error) {
    if (error.code !== "regions_conflict") throw error;
    const isConfirmed = await confirmAction({
      title: "Someone else has changed these regions",
      description: "They were saved while you were editing. Saving yours replaces them.",
      submitText: "Replace theirs",
    });
    return isConfirmed ? saveOrResolveConflict(regions, error.fields.revision) : null;
  }
}

async function saveRegions() {
  const regions = state.draftRegions;
  validateRegionNames(regions);
  const camera = await saveOrResolveConflict(regions, editBase.revision);
  if (!camera) return;
  closeEditor();
  const coverage = regions.length ? formatCount(regions.length, "region") : "its whole frame";
  showSuccess(`Camera ${camera.name} now classifies ${coverage}.`);
}

async function toggleDetection() {
  const isDetecting = !getSelectedCamera().find;
  const { name } = await saveLayout({ find: isDetecting });
  showSuccess(`Camera ${name} ${isDetecting ? "now finds and counts objects" : "no longer finds objects"}.`);
}

/** Subscribe the region views to the state, and bind the editor's controls. */
export function initializeRegions() {
  subscribeToState(
    ["cameras", "source", "selectedRegions", "draftRegions", "predictions", "connectionStatus", "serverTime"],
    renderRegions,
  );
  imageArea.onpointerdown = startDrag;
  getElement("edit-regions").onclick = createActionHandler(openEditor);
  getElement("add-region").onclick = createActionHandler(addCenteredRegion);
  getElement("cancel-regions").onclick = createActionHandler(cancelEditing);
  getElement("reload-regions").onclick = createActionHandler(reloadRegions);
  window.onbeforeunload = (event) => {
    if (hasUnsavedRegions()) event.preventDefault();
  };
  getElement("save-regions").onclick = createActionHandler(saveRegions);
  getElement("detection-switch").onclick = createActionHandler(toggleDetection);
}
