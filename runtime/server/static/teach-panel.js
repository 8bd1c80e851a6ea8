/** @file The teach panel: selecting the target class and domain, and adding frames, chosen files or dropped files. */

import { waitMilliseconds } from "./api.js";
import { pickClass, pickDomain } from "./dialogs.js";
import { getElement, setEnabled, setText, takeSelectedFiles } from "./dom.js";
import { formatCount, formatLabel, quoteName } from "./formatting.js";
import {
  addBurstFrames,
  addFiles,
  addServerImages,
  CAPTURE_FRAME_COUNT,
  createTarget,
  describeTarget,
  describeTargetDomain,
} from "./labeling.js";
import { captureWebcamFrame, describeLiveSource, getWebcamHistory, showTestFile } from "./live-view.js";
import { createActionHandler, showError, showProgress } from "./notifications.js";
import {
  findClass,
  findDomain,
  getSelectedCamera,
  getSelectedRegion,
  isCameraLive,
  isConnected,
  NEGATIVE_LABEL,
  state,
  subscribeToState,
  updateState,
  WEBCAM_SOURCE,
} from "./state.js";

const WEBCAM_CAPTURE_INTERVAL_MS = 300;
const CAPTURE_INSTRUCTION = "Turn the object slowly.";

const domainButtons = document.querySelectorAll(".domain-button");
let highlightedDropTarget = null;

/** Return why frames cannot be captured from the selected source, or "" if they can. */
function getCaptureDisabledReason() {
  if (!isConnected()) return "Waiting for the server.";
  if (state.source === WEBCAM_SOURCE) return state.localPrediction ? "" : "Waiting for the webcam.";
  if (!getSelectedCamera()) return "Images can be chosen, dropped here, or taken with the webcam.";
  if (state.draftRegions) return "Save the regions first.";
  if (!isCameraLive()) return `Camera ${state.source} delivers no frames.`;
  const region = getSelectedRegion();
  return region && !region.error ? "" : "Choose a region of the image.";
}

function describeNextOperation(disabledReason) {
  const { targetLabel } = state;
  if (targetLabel === undefined) return `Choose a class, or name a new one. ${disabledReason}`;
  if (disabledReason) return `${disabledReason} Files are learned ${describeTarget(createTarget(targetLabel))}.`;
  const isDetecting = getSelectedCamera()?.find;
  const frameText = `up to ${formatCount(CAPTURE_FRAME_COUNT, "image")}`;
  const subject = isDetecting ? "the object in view, or the next one," : frameText;
  return `Learns ${subject} ${describeTarget(createTarget(targetLabel, describeLiveSource()))}.`;
}

function renderDomainButton(button) {
  const { targetLabel, targetDomain } = state;
  const appliesToAllDomains = targetLabel === NEGATIVE_LABEL && button.id === "target-domain";
  const isOverridden = Boolean(targetDomain) && !appliesToAllDomains;
  setText(button.firstElementChild, appliesToAllDomains ? "All" : targetDomain || "Automatic");
  setEnabled(button, !appliesToAllDomains);
  button.classList.toggle("overridden", isOverridden);
  button.classList.toggle("new", isOverridden && !findDomain(targetDomain));
}

function renderTeachPanel() {
  const { targetLabel } = state;
  const classButton = getElement("target-class");
  const classText = targetLabel === undefined ? "Choose or name…" : formatLabel(targetLabel);
  setText(classButton.firstElementChild, classText);
  classButton.classList.toggle("new", typeof targetLabel === "string" && !findClass(targetLabel));
  domainButtons.forEach(renderDomainButton);
  // On a phone, only the class and the capture button stay in view, so the caption names an overridden domain.
  const { domain } = createTarget(targetLabel);
  setText(getElement("class-caption"), domain ? `Teach in the domain ${quoteName(domain)} as` : "Teach as");
  const disabledReason = getCaptureDisabledReason();
  setText(getElement("target-summary"), describeNextOperation(disabledReason));
  setEnabled(getElement("capture"), !disabledReason);
}

async function selectTargetClass() {
  const targetLabel = await pickClass({
    title: "Which class do new images go to?",
    description: describeTargetDomain(),
  });
  if (targetLabel !== undefined) updateState({ targetLabel });
}

async function selectTargetDomain() {
  const targetDomain = await pickDomain();
  if (targetDomain !== undefined) updateState({ targetDomain });
}

async function addFilesToClass(files, label) {
  if (label === undefined) {
    const title = `Teach ${formatCount(files.length, "image")} as…`;
    label = await pickClass({ title, description: describeTargetDomain() });
  }
  if (label !== undefined) await addFiles(files, createTarget(label));
}

/** Open the file chooser and add the selection to `label`. If `label` is undefined, ask for the class. */
export function chooseFiles(label) {
  const input = getElement("file-input");
  input.onchange = () => {
    const files = takeSelectedFiles(input);
    if (files.length) addFilesToClass(files, label).catch(showError);
  };
  input.click();
}

function addCameraFrames(target) {
  const instruction = getSelectedCamera().find ? "Let one object pass, or put it in view." : CAPTURE_INSTRUCTION;
  const query = { region: getSelectedRegion().name, frames: CAPTURE_FRAME_COUNT };
  return addServerImages(`v1/cameras/${state.source}/examples`, query, target, instruction);
}

async function addWebcamFrames(target) {
  const earlierFrames = getWebcamHistory();
  const files = [];
  while (files.length < CAPTURE_FRAME_COUNT) {
    showProgress(`Capturing image ${files.length + 1} of ${CAPTURE_FRAME_COUNT}.`, CAPTURE_INSTRUCTION);
    await waitMilliseconds(WEBCAM_CAPTURE_INTERVAL_MS);
    files.push(await captureWebcamFrame());
  }
  return addBurstFrames(files, earlierFrames, target);
}

async function captureExamples() {
  if (state.targetLabel === undefined) {
    await selectTargetClass();
    return;
  }
  const target = createTarget(state.targetLabel, describeLiveSource());
  const viewport = getElement("viewport");
  viewport.scrollIntoView({ block: "nearest" });
  viewport.classList.add("recording");
  try {
    await (state.source === WEBCAM_SOURCE ? addWebcamFrames(target) : addCameraFrames(target));
  } finally {
    viewport.classList.remove("recording");
  }
}

/** Return the effect of a drop on `element`. An ancestor with a `dropLabel` property accepts images for that label. */
function findDropTarget(element) {
  if (state.health?.read_only || element.closest("#live")) return { element: getElement("live"), classifyOnly: true };
  if (element.closest("#teach-panel")) return { element: getElement("teach-panel"), label: state.targetLabel };
  let ancestor = element;
  while (ancestor && ancestor.dropLabel === undefined) ancestor = ancestor.parentElement;
  return { element: ancestor, label: ancestor?.dropLabel };
}

function highlightDropTarget(element, hint = "") {
  highlightedDropTarget?.classList.remove("drop-target");
  highlightedDropTarget = element;
  highlightedDropTarget?.classList.add("drop-target");
  setText(getElement("drop-hint"), hint);
}

function hasFiles(dragEvent) {
  return dragEvent.dataTransfer.types.includes("Files");
}

function handleDragOver(event) {
  if (!hasFiles(event)) return;
  event.preventDefault();
  const { element, classifyOnly, label } = findDropTarget(event.target);
  if (classifyOnly) highlightDropTarget(element, "Drop to classify it");
  else if (label === undefined) highlightDropTarget(element, "Drop, and then choose a class");
  else highlightDropTarget(element, `Drop to teach ${describeTarget(createTarget(label))}`);
}

async function handleDrop(event) {
  if (!hasFiles(event)) return;
  event.preventDefault();
  highlightDropTarget(null);
  if (document.querySelector("main").inert) throw new Error("The page is still loading. Drop the files again.");
  if ([...event.dataTransfer.items].some((item) => item.webkitGetAsEntry()?.isDirectory)) {
    throw new Error("A folder cannot be dropped. Open it, and drop its images.");
  }
  const files = [...event.dataTransfer.files];
  if (files.length === 0) return;
  const { classifyOnly, label } = findDropTarget(event.target);
  if (!classifyOnly) await addFilesToClass(files, label);
  else if (files.length === 1) await showTestFile(files[0]);
  else throw new Error("The live view takes one image at a time. To teach several, drop them on a class.");
}

/** Subscribe the teach panel to the state, and bind its buttons and the document's drag-and-drop handlers. */
export function initializeTeachPanel() {
  subscribeToState(
    [
      "targetLabel",
      "targetDomain",
      "contents",
      "cameras",
      "source",
      "selectedRegions",
      "draftRegions",
      "connectionStatus",
      "localPrediction",
    ],
    renderTeachPanel,
  );
  getElement("target-class").onclick = createActionHandler(selectTargetClass);
  getElement("choose-files").onclick = () => chooseFiles(state.targetLabel);
  getElement("capture").onclick = createActionHandler(captureExamples);
  for (const button of domainButtons) button.onclick = createActionHandler(selectTargetDomain);

  document.ondragover = handleDragOver;
  document.ondrop = (event) => handleDrop(event).catch(showError);
  document.ondragleave = ({ relatedTarget }) => {
    if (!relatedTarget) highlightDropTarget(null);
  };
  // A dragged thumbnail counts as a file, so an accidental drag would add it as an example.
  document.ondragstart = (event) => {
    if (event.target.tagName === "IMG") event.preventDefault();
  };
}
