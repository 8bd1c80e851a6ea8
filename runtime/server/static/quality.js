/** @file The Quality tab: the leave-one-out report, the minimum confidence, and calibration. */

import {
  describeOversizedFiles,
  fetchResource,
  getExampleImageUrl,
  isWithinBodyLimit,
  sendChange,
  uploadFiles,
} from "./api.js";
import { createClassLink, deleteExample, getClassUrl, joinClasses, promptToRelabel } from "./classes.js";
import { pickSurvivingClass } from "./dialogs.js";
import {
  createButton,
  createElement,
  createThumbnail,
  createTitleBlock,
  getElement,
  PagedList,
  setEnabled,
  setText,
  takeSelectedFiles,
} from "./dom.js";
import { formatCount, formatLabels, formatPercent, quoteName } from "./formatting.js";
import { createChoiceButton, describeSkippedFiles, relabelExample } from "./labeling.js";
import { formatMessage } from "./messages.js";
import { createActionHandler, createLoader, showError, showSuccess, showUploadReport } from "./notifications.js";
import { getActiveTab, state, subscribeToState } from "./state.js";

const PAGE_SIZE = 6;

const confidenceSlider = getElement("min-confidence"); // in percent
const weakClassList = new PagedList(getElement("weak-classes"), {
  getKey: (weakClass) => [weakClass, state.thumbnails.get(weakClass.label)],
  createItem: createWeakClassLink,
  pageSize: PAGE_SIZE,
});
const confusedPairList = new PagedList(getElement("confused-pairs"), {
  createItem: createConfusedPairRow,
  pageSize: PAGE_SIZE,
});
const doubtfulLabelList = new PagedList(getElement("doubtful-labels"), {
  getKey: ({ hash, label, likely }) => [hash, label, likely],
  createItem: createDoubtfulLabelCard,
  pageSize: PAGE_SIZE,
});
let report = null; // the response of GET /v1/quality

const loadReport = createLoader("The quality report", async () => {
  if (getActiveTab() !== "quality" || !state.contents) return;
  const previousMinConfidence = report?.min_confidence;
  report = await fetchResource("v1/quality");
  // A reload keeps a slider position that the user has not applied yet.
  if (report.min_confidence !== previousMinConfidence) confidenceSlider.value = Math.round(100 * report.min_confidence);
  renderReport();
});

function describeWeakness({ examples, recognised: recall }) {
  if (examples === 1 || recall === 1) return "needs more";
  return recall === null ? "too similar to evaluate" : `${formatPercent(recall)} recognized`;
}

function createWeakClassLink(weakClass) {
  return createClassLink(
    weakClass.label,
    `${formatCount(weakClass.examples, "image")}, ${describeWeakness(weakClass)}`,
  );
}

function createConfusedPairRow({ labels, pictures: imageCount }) {
  const [firstLink, secondLink] = labels.map((name) => createElement("a", { href: getClassUrl(name) }, name));
  const names = createElement("span", {}, firstLink, " and ", secondLink);
  const handleJoin = createActionHandler(async () => {
    const into = await pickSurvivingClass(labels);
    if (into) await joinClasses(labels[1 - labels.indexOf(into)], into);
  });
  return createElement(
    "div",
    { className: "entry" },
    createTitleBlock(names, `${formatCount(imageCount, "image")} classified as the other class`),
    createButton("Join…", handleJoin, { className: "small requires-write" }),
  );
}

async function confirmLabel({ hash, label }) {
  await sendChange("PUT", `v1/examples/${hash}/kept`);
  showSuccess(`The image keeps the label ${quoteName(label)}.`);
}

function createDoubtfulLabelCard(example) {
  const { hash, label, likely } = example;
  const reason = likely ? `Looks more like ${quoteName(likely)}` : "Unlike the other images of its class";
  const hasImage = state.thumbnails.has(label);
  const choices = createElement(
    "div",
    { className: "choices requires-write" },
    createChoiceButton(`Keep ${quoteName(label)}`, () => confirmLabel(example), "candidate"),
    likely && createChoiceButton(`Change to ${quoteName(likely)}`, () => relabelExample(hash, likely), "candidate"),
    createChoiceButton("Other…", () => promptToRelabel(example)),
    createChoiceButton("Delete", () => deleteExample(example)),
  );
  return createElement(
    "div",
    { className: "card" },
    hasImage ? createThumbnail(getExampleImageUrl(hash)) : createElement("i", { className: "thumbnail" }),
    createElement("div", { className: "card-header" }, createTitleBlock(label, reason)),
    choices,
  );
}

function describeTradeOff({ answered, precision }) {
  const coverageText = `it answers ${formatPercent(answered)}`;
  if (precision === null) return coverageText;
  return `${coverageText}, and ${formatPercent(precision)} of those answers are correct`;
}

function renderConfidenceSlider() {
  const percent = confidenceSlider.valueAsNumber;
  const tradeOff = report.curve[percent];
  setText(getElement("min-confidence-value"), percent ? `${percent}% sure` : "No minimum");
  setText(getElement("trade-off"), tradeOff ? `Of the taught images, ${describeTradeOff(tradeOff)}.` : "");
  setEnabled(getElement("apply-min-confidence"), percent !== Math.round(100 * report.min_confidence));
}

function renderReport() {
  const { judged: evaluatedCount, recognised: accuracy } = report;
  getElement("quality-report").hidden = state.contents.classes.length === 0;
  setText(getElement("accuracy"), evaluatedCount ? formatPercent(accuracy) : "");
  const caption = evaluatedCount
    ? `of ${formatCount(evaluatedCount, "taught image")} are recognized when each is left out in turn. ` +
      "New images are usually harder."
    : "Teach two classes, with a few different images of each, to see how well they are distinguished.";
  setText(getElement("accuracy-caption"), caption);
  weakClassList.setItems(report.weak);
  confusedPairList.setItems(report.confused);
  doubtfulLabelList.setItems(report.doubtful);
  renderConfidenceSlider();
  setEnabled(getElement("reset-calibration"), Boolean(state.contents.calibration || report.min_confidence));
}

/** Return the label of a file at DIRECTORY/LABEL/..., or undefined if it is hidden or has no class directory. */
function getLabelFromPath(file) {
  const segments = file.webkitRelativePath.split("/");
  const isHidden = segments.some((segment) => segment.startsWith("."));
  return segments.length > 2 && !isHidden ? segments[1] : undefined;
}

async function calibrateOnFiles(selectedFiles) {
  const files = selectedFiles.filter(getLabelFromPath);
  if (files.length === 0) {
    throw new Error(
      "That folder has no subfolders of images. Make one subfolder for each class, with the class's name.",
    );
  }
  const result = await uploadFiles(files.filter(isWithinBodyLimit), {
    operation: "calibration",
    query: { min_precision: getElement("min-precision").value },
    progressText: "Calibrating…",
    getLabel: getLabelFromPath,
  });
  const lowCoverageLabels = result.seldom_answered.map(({ label }) => label);
  const errorTexts = [...describeOversizedFiles(files), ...result.errors.map(formatMessage)];
  const lines = [
    `It now answers only when ${formatPercent(result.chosen.min_confidence)} sure.`,
    `Of these images, ${describeTradeOff(result.chosen)}.`,
    lowCoverageLabels.length > 0 &&
      `Rarely answered: ${formatLabels(lowCoverageLabels, 5)}. Teach more images of those.`,
    ...result.warnings.map(formatMessage),
    ...describeSkippedFiles(errorTexts),
  ];
  showUploadReport(lines, errorTexts.length > 0);
}

async function applyMinConfidence() {
  const percent = confidenceSlider.valueAsNumber;
  await sendChange("PUT", "v1/calibration", { min_confidence: percent / 100 });
  showSuccess(
    percent ? `It now answers only when ${percent}% sure.` : "It now answers at any confidence.",
    state.contents.calibration && "The calibration may require a higher confidence.",
  );
}

async function resetCalibration() {
  await sendChange("DELETE", "v1/calibration");
  showSuccess("It now uses the default threshold.");
}

/** Subscribe the Quality tab to the state, and bind its controls. */
export function initializeQuality() {
  subscribeToState(["route", "contents"], loadReport);
  confidenceSlider.oninput = renderConfidenceSlider;
  getElement("apply-min-confidence").onclick = createActionHandler(applyMinConfidence);
  getElement("reset-calibration").onclick = createActionHandler(resetCalibration);
  const directoryInput = getElement("directory-input");
  getElement("calibrate").onclick = () => directoryInput.click();
  directoryInput.onchange = () => {
    const files = takeSelectedFiles(directoryInput);
    if (files.length) calibrateOnFiles(files).catch(showError);
  };
}
