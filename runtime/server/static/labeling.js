/**
 * @file Adding and relabeling examples, and the buttons and cards that label an image with one click.
 *
 * The target of an operation is fixed before the operation starts, and its result names the target again.
 */

import {
  describeOversizedFiles,
  fetchResource,
  isWithinBodyLimit,
  RequestError,
  sendChangeForResult,
  uploadFiles,
} from "./api.js";
import { pickClass } from "./dialogs.js";
import {
  createButton,
  createElement,
  createThumbnail,
  createTitleBlock,
  focusFirstControl,
  renderList,
  setText,
  suppressClicks,
} from "./dom.js";
import {
  formatConfidence,
  formatCount,
  formatLabel,
  formatNumber,
  isLongName,
  joinDetails,
  quoteLabel,
  quoteName,
} from "./formatting.js";
import { undoChange } from "./history.js";
import { getCurrentLabel } from "./identities.js";
import { formatMessage, formatReason } from "./messages.js";
import { createActionHandler, showProgress, showSuccess, showUploadReport } from "./notifications.js";
import { canUndoChange, findDomain, NEGATIVE_LABEL, state } from "./state.js";

/** The number of frames that one capture from a camera, an object or the webcam adds. */
export const CAPTURE_FRAME_COUNT = 8;
const MAX_LISTED_FILES = 100;
const SKIP_CAPTIONS = { empty: "empty", other_object: "other object" };

/**
 * @typedef {object} Target The destination of new examples.
 * @property {?string} label A class label, or `NEGATIVE_LABEL`.
 * @property {string} domain A domain name, or "" for automatic lookup.
 * @property {string} origin A phrase such as "the webcam", or "" for files.
 */

/**
 * @typedef {object} Subject An image that the user can label.
 * @property {string} imageUrl
 * @property {string} origin As in `Target`.
 * @property {(target: Target) => Promise} addExamples Adds the image to the target.
 */

/** Return the `Target` for `label` and `origin` in the selected domain. Negative examples apply to every domain. */
export function createTarget(label, origin = "") {
  return { label, origin, domain: label === NEGATIVE_LABEL ? "" : state.targetDomain };
}

function describeLabel({ label, origin }) {
  const text = `as ${quoteLabel(label)}`;
  return origin ? `from ${origin} ${text}` : text;
}

/** Return a phrase for `target`, such as `from the webcam as “mug” in the new domain “night”`. */
export function describeTarget(target) {
  if (!target.domain) return describeLabel(target);
  const noun = findDomain(target.domain) ? "domain" : "new domain";
  return `${describeLabel(target)} in the ${noun} ${quoteName(target.domain)}`;
}

/** Return a sentence that names the selected domain, or "" for automatic lookup. */
export function describeTargetDomain() {
  return state.targetDomain ? `It goes to the domain ${quoteName(state.targetDomain)}.` : "";
}

/** Return the notification lines for `errorTexts`, which has one text for each skipped file. */
export function describeSkippedFiles(errorTexts) {
  if (errorTexts.length === 0) return [];
  const lines = [`Skipped ${formatCount(errorTexts.length, "file")}:`, ...errorTexts.slice(0, MAX_LISTED_FILES)];
  if (errorTexts.length > MAX_LISTED_FILES) lines.push(`And ${errorTexts.length - MAX_LISTED_FILES} more.`);
  return lines;
}

function buildTargetQuery({ label, domain }) {
  const labelQuery = label === NEGATIVE_LABEL ? { none: true } : { label };
  return { ...labelQuery, domain: domain || undefined };
}

function summarizeResult({ added, relabelled, corrections, duplicates, change, domains }, target, contents) {
  let destination = describeLabel(target);
  if (target.label !== NEGATIVE_LABEL && (target.domain || state.contents.domains.length > 1)) {
    destination += ` in the domain ${domains.map(quoteName).join(" and ")}`;
  }
  const learnedCount = added + relabelled.length;
  const isInactive = (name) => contents?.domains.some((domain) => domain.name === name && domain.missing > 0);
  if (learnedCount && domains.some(isInactive)) {
    return `Stored ${formatCount(learnedCount, "image")} ${destination}, with no effect on answers yet.`;
  }
  if (learnedCount) {
    const duplicateText = duplicates ? ` It already had ${formatNumber(duplicates)} more.` : "";
    return `Learned ${formatCount(learnedCount, "image")} ${destination}.${duplicateText}`;
  }
  if (corrections) return `Corrected: it now knows ${formatCount(corrections, "misclassified image")} ${destination}.`;
  if (change) return `It now knows these images ${destination}.`;
  if (duplicates) return `Nothing changed: it already had ${formatCount(duplicates, "image")} ${destination}.`;
  return "Nothing was learned.";
}

function describeRelabeledExamples(relabeledExamples, contents) {
  const countsByOldLabel = new Map();
  for (const { old } of relabeledExamples) countsByOldLabel.set(old, (countsByOldLabel.get(old) ?? 0) + 1);
  return [...countsByOldLabel].map(([oldLabel, count]) => {
    const text = `Moved ${formatCount(count, "image")} from ${quoteLabel(oldLabel)}`;
    const wasRemoved = oldLabel !== NEGATIVE_LABEL && contents?.classes.every(({ label }) => label !== oldLabel);
    return wasRemoved ? `${text}, which had no others and was removed.` : `${text}.`;
  });
}

function createBurstFrame({ preview, skipped }) {
  const caption = skipped && createElement("figcaption", {}, SKIP_CAPTIONS[skipped] ?? skipped);
  const description = skipped ? "A frame that was left out" : "A frame that was taught";
  const image = createThumbnail(`v1/previews/${preview}`, description);
  return createElement("figure", { className: skipped ? "skipped" : "" }, image, caption);
}

/** Return the notification lines that show the captured `frames`, and count those that were left out. */
function describeBurst(frames) {
  if (frames.length === 0) return [];
  const skippedCount = frames.filter(({ skipped }) => skipped).length;
  return [
    createElement("div", { className: "burst" }, ...frames.map(createBurstFrame)),
    skippedCount > 0 && `Left out ${skippedCount} of ${formatCount(frames.length, "frame")}.`,
  ];
}

/**
 * Wait for the result of an add operation, and show it.
 * @param {Promise<object>} request
 * @param {Target} target
 * @param {{oversizedTexts: string[]}} [upload] For an upload: one text for each file that was not sent.
 */
async function reportResult(request, target, upload = undefined) {
  let result;
  try {
    result = await request;
  } catch (error) {
    // After a lost response or an internal server error, the change may have been committed.
    const wasRejected = error instanceof RequestError && error.status !== 500;
    throw wasRejected ? new Error(`Nothing was learned. ${error.message}`, { cause: error }) : error;
  }
  const [classReport] = result.classes;
  const contents = await fetchResource("v1/classes").catch(() => null);
  const errorTexts = [...(upload?.oversizedTexts ?? []), ...result.errors.map(formatMessage)];
  const skippedText = errorTexts.length ? ` ${formatNumber(errorTexts.length)} could not be used.` : "";
  const lines = [
    summarizeResult(result, target, contents) + skippedText,
    ...describeBurst(result.frames ?? []),
    ...describeRelabeledExamples(result.relabelled, contents),
    ...result.warnings.map(formatMessage),
    classReport?.resembles && `It resembles ${quoteName(classReport.resembles)}.`,
    classReport?.needs_more && "Teach more images of it, from other angles.",
    ...describeSkippedFiles(errorTexts),
  ];
  if (upload) showUploadReport(lines, errorTexts.length > 0);
  else showSuccess(...lines);
  return result;
}

/**
 * Add images that are on the server (camera frames, an object's crops or an inbox frame), and show the result.
 * @param {string} path The route that adds them.
 * @param {object} query The route's parameters, other than the label and the domain.
 * @param {Target} target
 * @param {string} [instruction] A line to show while the request runs.
 * @returns {Promise<object>} The server's result.
 */
export function addServerImages(path, query, target, instruction = "") {
  showProgress(`Learning ${describeTarget(target)}…`, instruction);
  return reportResult(sendChangeForResult("POST", path, { ...query, ...buildTargetQuery(target) }), target);
}

/**
 * Add the frames of a webcam's burst that show its subject, and show the result.
 * @param {File[]} frames
 * @param {File[]} earlierFrames The frames from which the server estimates the empty scene, oldest first.
 * @param {Target} target
 * @returns {Promise<object>} The server's result.
 */
export function addBurstFrames(frames, earlierFrames, target) {
  showProgress(`Learning ${describeTarget(target)}…`);
  const form = new FormData();
  for (const frame of [...earlierFrames, ...frames]) form.append("picture", frame);
  const query = { ...buildTargetQuery(target), history: earlierFrames.length };
  return reportResult(sendChangeForResult("POST", "v1/examples/burst", query, form), target);
}

/**
 * Add files as one change, and show the result. Oversized and unreadable files are skipped and listed.
 * @param {File[]} files
 * @param {Target} target
 * @returns {Promise<object>} The server's result.
 */
export async function addFiles(files, target) {
  const oversizedTexts = describeOversizedFiles(files);
  if (oversizedTexts.length === files.length) {
    throw new Error(`Nothing was learned. ${oversizedTexts.slice(0, 5).join(" ")}`);
  }
  const request = uploadFiles(files.filter(isWithinBodyLimit), {
    operation: "examples",
    query: { ...buildTargetQuery(target), skip_unreadable: true },
    progressText: `Learning ${describeTarget(target)}…`,
  });
  return reportResult(request, target, { oversizedTexts });
}

/** Give the stored example with `hash` a new `label`, and show the result. The example stays in its domain. */
export function relabelExample(hash, label) {
  const target = { label, origin: "", domain: "" };
  return reportResult(
    sendChangeForResult("PATCH", "v1/examples", { example: hash, ...buildTargetQuery(target) }),
    target,
  );
}

/** Move every negative example to the class `label`, and show the result. */
export function relabelNegatives(label) {
  return reportResult(sendChangeForResult("PATCH", "v1/examples/none", { to: label }), {
    label,
    origin: "",
    domain: "",
  });
}

/** Create a button for a `.choices` grid that shows `text` and runs `action`. `className` selects its style. */
export function createChoiceButton(text, action, className = "") {
  const button = createButton(text, createActionHandler(action), { className });
  button.classList.toggle("long", isLongName(text));
  return button;
}

/**
 * Render one button for each candidate label, followed by "Other…" and "None of these".
 * @param {HTMLElement} parent
 * @param {Array<string | null | undefined>} candidateLabels Duplicates and empty values are skipped.
 * @param {() => (Subject | Promise<Subject>)} captureSubject Runs at the click, because a live view can change while
 *   the user types a name.
 */
export function renderLabelButtons(parent, candidateLabels, captureSubject) {
  async function applyLabel(label) {
    const { imageUrl, origin, addExamples } = await captureSubject();
    if (label === undefined) {
      label = await pickClass({ title: "What is this?", description: describeTargetDomain(), imageUrl });
    }
    if (label !== undefined) await addExamples(createTarget(label, origin));
  }

  const uniqueLabels = [...new Set(candidateLabels.filter(Boolean))];
  const choices = [
    ...uniqueLabels.map((label) => ({ label, text: formatLabel(label), className: "candidate" })),
    { label: undefined, text: "Other…" },
    { label: NEGATIVE_LABEL, text: "None of these" },
  ];
  renderList(parent, choices, {
    createItem: ({ label, text, className }) => createChoiceButton(text, () => applyLabel(label), className),
  });
}

/** Return the labels that a card offers for `prediction`: the selected class and the two best candidates. */
export function getSuggestedLabels(prediction) {
  return [state.targetLabel, ...prediction.candidates.slice(0, 2).map(({ label }) => getCurrentLabel(label))];
}

/** Return the outcome of a card whose images were taught as `label` by the change with `changeId`. */
export function describeLabeling({ label, changeId }) {
  const undoAction = canUndoChange(changeId) ? () => undoChange(changeId) : undefined;
  return { text: `Taught as ${quoteLabel(getCurrentLabel(label) ?? label)}.`, undoText: "Undo", undoAction };
}

function createOutcome({ text, undoText, undoAction }) {
  const button = undoAction && createButton(undoText, createActionHandler(undoAction), { className: "small" });
  return createElement("div", {}, createElement("span", {}, text), button);
}

/**
 * Create a card that shows images beside its label buttons. A resolved card keeps its size, so no other card moves.
 * @param {HTMLElement} images A thumbnail, or a container of several.
 * @param {() => Subject} captureSubject Returns what a click on a label button applies to.
 * @param {...HTMLElement} headerControls Additional controls for the card's header.
 * @returns {HTMLElement} The card. `updateCard` fills it.
 */
export function createCard(images, captureSubject, ...headerControls) {
  return createElement(
    "div",
    { className: "card", captureSubject },
    images,
    createElement("div", { className: "card-header" }, createTitleBlock("", ""), ...headerControls),
    createElement("div", { className: "choices requires-write" }),
    createElement("div", { className: "outcome" }),
  );
}

/**
 * Update the content of a card.
 * @param {HTMLElement} card A result of `createCard`.
 * @param {object} content
 * @param {{label: ?string, confidence: number, reason: ?string, candidates: Array}} content.prediction
 * @param {string} [content.title] Replaces the prediction in the header.
 * @param {Array} content.details The parts of the caption. Falsy values are skipped.
 * @param {?Array} content.suggestedLabels The labels to offer, or null to leave the buttons unchanged.
 * @param {?{text: string, undoText?: string, undoAction?: Function}} content.outcome How the card was resolved.
 */
export function updateCard(card, { prediction, title, details, suggestedLabels, outcome }) {
  const hadFocus = card.contains(document.activeElement);
  const choicesElement = card.querySelector(".choices");
  const outcomeElement = card.querySelector(".outcome");
  const { label, confidence } = prediction;
  const explanation = label === null ? formatReason(prediction) : formatConfidence(confidence);
  setText(card.querySelector(".card-header b"), title ?? formatLabel(getCurrentLabel(label) ?? label, "Unknown"));
  setText(card.querySelector(".card-header small"), joinDetails([!title && explanation, ...details]));
  if (suggestedLabels && !outcome) renderLabelButtons(choicesElement, suggestedLabels, card.captureSubject);
  renderList(outcomeElement, outcome ? [outcome] : [], {
    getKey: ({ text, undoAction }) => [text, Boolean(undoAction)],
    createItem: createOutcome,
  });

  if (card.classList.contains("resolved") === Boolean(outcome)) return;
  card.classList.toggle("resolved");
  suppressClicks(card);
  if (hadFocus) focusFirstControl(outcome ? outcomeElement : choicesElement);
}
