/** @file The live view: its source (a server camera, the webcam or a file), the prediction, and corrections. */

import { describeOversizedFiles, fetchResource, isWithinBodyLimit, postImage, waitMilliseconds } from "./api.js";
import {
  createButton,
  createElement,
  getElement,
  renderList,
  setText,
  takeSelectedFiles,
  trackInteraction,
} from "./dom.js";
import {
  formatCameraRegion,
  formatConfidence,
  formatLabel,
  formatTime,
  isLongName,
  joinDetails,
  quoteName,
} from "./formatting.js";
import { getCurrentLabel } from "./identities.js";
import { addFiles, renderLabelButtons } from "./labeling.js";
import { formatErrorField, formatReason } from "./messages.js";
import { confirmDiscardingRegions } from "./regions.js";
import {
  FILE_SOURCE,
  getRegionKey,
  getSelectedCamera,
  getSelectedRegion,
  getTrackedObjects,
  isCameraLive,
  isConnected,
  state,
  subscribeToState,
  updateState,
  WEBCAM_SOURCE,
} from "./state.js";

const LOCAL_SOURCE_NAMES = new Map([
  [WEBCAM_SOURCE, "Webcam"],
  [FILE_SOURCE, "Try an image"],
]);
const CAMERA_POLL_INTERVAL_MS = 80;
const WEBCAM_POLL_INTERVAL_MS = 300;
const WEBCAM_HISTORY_STRIDE = 4; // Every fourth polled frame of about the last 20 seconds is kept for a burst.
const WEBCAM_HISTORY_LENGTH = 16;
const ERROR_POLL_INTERVAL_MS = 1000;
const MAX_SNAPSHOT_WIDTH = 640;
const MAX_PREDICTION_AGE_SECONDS = 25; // The server classifies a static region again every 10 seconds.

const frameImage = getElement("frame");
const webcamVideo = getElement("webcam");
const isUserCorrecting = trackInteraction(getElement("corrections"));
let sourceController = new AbortController(); // Aborted when another source is selected.
let sourceNotice = ""; // Why the source has no current frame, or "".
let correctionImageUrl = "";
let webcamHistory = [];

function selectSource(source, testFile = null) {
  sourceController.abort();
  sourceController = new AbortController();
  const { signal } = sourceController;
  if (webcamVideo.srcObject) stopTracks(webcamVideo.srcObject);
  webcamVideo.srcObject = null;
  webcamVideo.hidden = true;
  frameImage.hidden = true;
  sourceNotice = source === FILE_SOURCE ? "" : "Connecting…";
  updateState({ source, testFile, localPrediction: null, draftRegions: null });

  if (source === WEBCAM_SOURCE) {
    startWebcam(signal).catch((error) => {
      if (!signal.aborted) setSourceNotice(describeWebcamError(error));
    });
  } else if (source !== FILE_SOURCE) {
    pollSource(() => fetchResource(`v1/cameras/${source}/frame`), showImage, CAMERA_POLL_INTERVAL_MS, signal);
  }
}

/** Show `file` in the live view and classify it, without adding it as an example. */
export async function showTestFile(file) {
  if (!(await confirmDiscardingRegions())) return;
  selectSource(FILE_SOURCE, file);
  if (!isWithinBodyLimit(file)) {
    setSourceNotice(describeOversizedFiles([file])[0]);
    return;
  }
  showImage(file);
  await classifyTestFile();
}

async function classifyTestFile() {
  const { testFile } = state;
  if (!testFile || !isWithinBodyLimit(testFile)) return;
  const form = new FormData();
  form.append("picture", testFile);
  try {
    const localPrediction = await postImage("v1/classify", form);
    if (testFile !== state.testFile) return;
    setSourceNotice("");
    updateState({ localPrediction });
  } catch (error) {
    if (testFile === state.testFile) setSourceNotice(error.message);
  }
}

/** Call `fetchResult` until `signal` aborts. Requests never overlap, so a slow network drops frames and adds no lag. */
async function pollSource(fetchResult, showResult, intervalMs, signal) {
  while (!signal.aborted) {
    if (isConnected()) {
      try {
        const result = await fetchResult();
        if (signal.aborted) return;
        setSourceNotice("");
        showResult(result);
      } catch (error) {
        if (signal.aborted) return;
        setSourceNotice(error.message);
      }
    }
    await waitMilliseconds(sourceNotice ? ERROR_POLL_INTERVAL_MS : intervalMs);
  }
}

function stopTracks(stream) {
  for (const track of stream.getTracks()) track.stop();
}

async function startWebcam(signal) {
  const stream = await navigator.mediaDevices.getUserMedia({ video: { facingMode: "environment" } });
  if (signal.aborted) {
    stopTracks(stream);
    return;
  }
  webcamVideo.srcObject = stream;
  webcamVideo.hidden = false;
  await webcamVideo.play();
  webcamHistory = [];
  let frameCount = 0;

  async function classifyFrame() {
    const frame = await captureWebcamFrame();
    if (frameCount++ % WEBCAM_HISTORY_STRIDE === 0) {
      webcamHistory = [...webcamHistory, frame].slice(-WEBCAM_HISTORY_LENGTH);
    }
    return postImage("v1/classify", frame);
  }

  pollSource(classifyFrame, (localPrediction) => updateState({ localPrediction }), WEBCAM_POLL_INTERVAL_MS, signal);
}

/** Return a sample of the webcam's recent frames, oldest first. Later frames do not change the result. */
export function getWebcamHistory() {
  return webcamHistory;
}

function describeWebcamError(error) {
  if (!navigator.mediaDevices) {
    return "Browsers allow a webcam only over HTTPS or on localhost. Choose images instead.";
  }
  if (error.name === "NotAllowedError") return "The browser blocks the webcam. Allow it, and press Webcam again.";
  return "No webcam is available. Plug it in, close other programs that use it, and press Webcam again.";
}

/**
 * Capture the webcam's current frame.
 * @returns {Promise<File>} A JPEG, at most `MAX_SNAPSHOT_WIDTH` pixels wide.
 * @throws {Error} The webcam is stopped or muted.
 */
export async function captureWebcamFrame() {
  const { srcObject, videoWidth, videoHeight } = webcamVideo;
  const track = srcObject?.getVideoTracks()[0];
  if (track?.readyState !== "live" || track.muted || !videoWidth) {
    throw new Error("The webcam delivers no frames. Press Webcam to restart it.");
  }
  const scale = Math.min(1, MAX_SNAPSHOT_WIDTH / videoWidth);
  const canvas = createElement("canvas", { width: videoWidth * scale, height: videoHeight * scale });
  canvas.getContext("2d").drawImage(webcamVideo, 0, 0, canvas.width, canvas.height);
  const blob = await new Promise((resolve) => canvas.toBlob(resolve, "image/jpeg", 0.92));
  return new File([blob], "webcam.jpg");
}

function showImage(blob) {
  const previousUrl = frameImage.src;
  frameImage.src = URL.createObjectURL(blob);
  URL.revokeObjectURL(previousUrl);
}

/** Show the server's JPEG rendition of a test file that the browser cannot decode, such as a TIFF or a HEIC. */
async function showServerPreview() {
  const { testFile } = state;
  if (!testFile) return;
  const preview = await postImage("v1/classify/preview", testFile).catch(() => null);
  if (preview && testFile === state.testFile) showImage(preview);
}

function setAspectRatio(width, height) {
  if (width) getElement("image-area").style.setProperty("--aspect", width / height);
}

function setSourceNotice(text) {
  sourceNotice = text;
  if (text && state.localPrediction) updateState({ localPrediction: null });
  renderSourceNotice();
}

function renderSourceNotice() {
  const camera = getSelectedCamera();
  let notice = sourceNotice;
  if (state.connectionStatus === "disconnected") notice = "No connection to the server.";
  else if (camera?.error && !camera.online) notice = formatErrorField(camera);
  const isAwaitingFile = state.source === FILE_SOURCE && !state.testFile;
  const placeholder = isAwaitingFile ? "Drop an image here, or press Try an image, to classify it." : "";
  setText(getElement("source-notice"), notice || placeholder);
  getElement("viewport").classList.toggle("stale", Boolean(notice));
}

function createSourceButton(source) {
  async function handleClick() {
    if (source === FILE_SOURCE) getElement("test-image-input").click();
    else if (await confirmDiscardingRegions()) selectSource(source);
  }
  return createButton(LOCAL_SOURCE_NAMES.get(source) ?? source, handleClick, { className: "small" });
}

function renderSourceButtons() {
  const sources = [...state.cameras.map(({ name }) => name), ...LOCAL_SOURCE_NAMES.keys()];
  renderList(getElement("sources"), sources, {
    createItem: createSourceButton,
    updateItem(button, source) {
      button.ariaPressed = source === state.source;
    },
  });
}

/** Return a phrase for the selected webcam or camera region, such as "region left of camera shelf". */
export function describeLiveSource() {
  return state.source === WEBCAM_SOURCE ? "the webcam" : formatCameraRegion(state.source, getSelectedRegion()?.name);
}

/** Return whether a camera's `prediction` is too old to show as live. */
export function isStalePrediction(prediction) {
  return state.serverTime - prediction.time > MAX_PREDICTION_AGE_SECONDS;
}

/** Return the latest prediction for `regionName` of the selected camera, if it is live and detection is off. */
export function getRegionPrediction(regionName) {
  if (!isCameraLive() || getSelectedCamera().find) return undefined;
  return state.predictions.get(getRegionKey(state.source, regionName));
}

/** Return the tracked objects in the selected camera's current frame. Unclassified ones have a null `confidence`. */
export function getVisibleObjects() {
  if (!isCameraLive() || !getSelectedCamera().find) return [];
  return getTrackedObjects().filter(({ missing }) => !missing);
}

function getObjectsInSelectedRegion() {
  return getVisibleObjects().filter(({ region }) => region === getSelectedRegion()?.name);
}

function getCurrentPrediction() {
  const camera = getSelectedCamera();
  if (!camera) return isConnected() ? state.localPrediction : null;
  if (!camera.find) return getRegionPrediction(getSelectedRegion()?.name);
  return getObjectsInSelectedRegion().findLast(({ confidence }) => confidence !== null);
}

function describePrediction(prediction) {
  return joinDetails([
    isStalePrediction(prediction) && `Not live: as of ${formatTime(prediction.time)}`,
    prediction.label === null ? formatReason(prediction) : formatConfidence(prediction.confidence),
    prediction.domain && state.contents?.domains.length > 1 && `domain ${quoteName(prediction.domain)}`,
  ]);
}

/** Return the text for a camera that finds objects, while it has no prediction. */
function describeObjectSearch() {
  if (!isCameraLive() || !getSelectedRegion() || getSelectedRegion().error) return "";
  // After a start or a gap, an object may be in view and have no track yet.
  const isSettled = state.objects.get(state.source)?.settled;
  return isSettled && getObjectsInSelectedRegion().length === 0 ? "Nothing in view" : "Looking…";
}

function renderPrediction({ hasClassChange = false } = {}) {
  const prediction = getCurrentPrediction();
  const isDetecting = Boolean(getSelectedCamera()?.find);
  let labelText = "";
  if (prediction) labelText = formatLabel(prediction.label, "Unknown");
  else if (isDetecting) labelText = describeObjectSearch();

  const labelElement = getElement("prediction-label");
  setText(labelElement, labelText);
  labelElement.title = labelText;
  labelElement.classList.toggle("known", Boolean(prediction?.label) && !isStalePrediction(prediction));
  labelElement.classList.toggle("long", isLongName(labelText));
  setText(getElement("prediction-details"), prediction ? describePrediction(prediction) : "");
  getElement("confidence-meter").style.setProperty("--fraction", prediction?.label ? prediction.confidence : 0);

  getElement("correction-panel").hidden = isDetecting; // Each detected object has a card with its own buttons.
  getElement("correction-panel").classList.toggle("idle", !prediction);
  if (prediction && !isDetecting) renderCorrections(prediction, hasClassChange);
}

function renderCorrections(prediction, hasClassChange) {
  const prompt = prediction.label === null ? "Say what it is" : "Wrong? Say what it is";
  const domainText = state.targetDomain && ` (goes to the domain ${quoteName(state.targetDomain)})`;
  setText(getElement("correction-prompt"), `${prompt}${domainText}:`);

  const isStreaming = isCameraLive() || state.source === WEBCAM_SOURCE;
  // The buttons must not change under the pointer, unless they may name a former class.
  if (isStreaming && isUserCorrecting() && !hasClassChange) return;
  const alternatives = prediction.candidates.map(({ label }) => label).filter((label) => label !== prediction.label);
  // Sorting by name keeps two buttons with similar scores from swapping on every frame.
  const labels = alternatives.slice(0, 2).map(getCurrentLabel).sort();
  renderLabelButtons(getElement("corrections"), labels, captureCorrectionSubject);
}

async function captureCorrectionSubject() {
  const { source, testFile } = state;
  if (testFile) return { imageUrl: frameImage.src, origin: "", addExamples: (target) => addFiles([testFile], target) };

  const origin = describeLiveSource();
  const regionPath = `v1/cameras/${source}/regions/${encodeURIComponent(getSelectedRegion()?.name)}/picture`;
  const blob = await (source === WEBCAM_SOURCE ? captureWebcamFrame() : fetchResource(regionPath));
  const file = new File([blob], "correction.jpg");
  URL.revokeObjectURL(correctionImageUrl);
  correctionImageUrl = URL.createObjectURL(file);
  return { imageUrl: correctionImageUrl, origin, addExamples: (target) => addFiles([file], target) };
}

/** Subscribe the live view to the state, and bind its event handlers. */
export function initializeLiveView() {
  subscribeToState(["cameras"], () => {
    const isSourceValid = LOCAL_SOURCE_NAMES.has(state.source) || getSelectedCamera();
    if (!isSourceValid) selectSource(state.cameras[0]?.name ?? FILE_SOURCE);
  });
  subscribeToState(["cameras", "source"], renderSourceButtons);
  subscribeToState(["cameras", "source", "connectionStatus"], renderSourceNotice);
  subscribeToState(["contents"], classifyTestFile);
  subscribeToState(
    [
      "localPrediction",
      "predictions",
      "objects",
      "cameras",
      "source",
      "selectedRegions",
      "connectionStatus",
      "serverTime",
      "targetDomain",
    ],
    renderPrediction,
  );
  subscribeToState(["contents"], () => renderPrediction({ hasClassChange: true }));

  webcamVideo.onresize = () => setAspectRatio(webcamVideo.videoWidth, webcamVideo.videoHeight);
  frameImage.onload = () => {
    frameImage.hidden = state.source === WEBCAM_SOURCE;
    setAspectRatio(frameImage.naturalWidth, frameImage.naturalHeight);
  };
  frameImage.onerror = showServerPreview;
  getElement("test-image-input").onchange = ({ target }) => {
    const [file] = takeSelectedFiles(target);
    if (file) showTestFile(file);
  };
}
