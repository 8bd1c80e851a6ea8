/**
 * @file The inbox: the review queue of unknown and low-confidence frames. Similar frames share a card.
 *
 * Cards are added and removed only when the user asks, because a layout shift could redirect a tap to another card.
 */

import { fetchResource, sendChange } from "./api.js";
import { pickClass } from "./dialogs.js";
import { createButton, createElement, createThumbnail, getElement, renderList, setEnabled, setText } from "./dom.js";
import { formatCameraRegion, formatCount, formatLabel, formatTime } from "./formatting.js";
import {
  addServerImages,
  createCard,
  createTarget,
  describeLabeling,
  describeTargetDomain,
  getSuggestedLabels,
  updateCard,
} from "./labeling.js";
import { formatReason } from "./messages.js";
import { createActionHandler, createLoader, showSuccess } from "./notifications.js";
import { getActiveTab, state, subscribeToState } from "./state.js";

const EMPTY_TEXT = "Frames that are unknown or uncertain will wait here for a label.";

let isLoaded = false;
let queuedFrames = new Map(); // id -> frame in the server's queue
let displayedGroups = []; // One array of similar frames for each card.
const outcomes = new Map(); // id -> how this page resolved the frame: { label, changeId } or { dismissedIds }
const deselectedIds = new Set(); // The frames that the user has excluded from their group.

// The server classifies the frames again for each request, so they are fetched only while the tab is open.
const loadInbox = createLoader("The inbox", async () => {
  if (getActiveTab() !== "inbox") return;
  const { frames } = await fetchResource("v1/inbox");
  queuedFrames = new Map(frames.map((frame) => [frame.id, frame]));
  isLoaded = true;
  if (displayedGroups.length) renderInbox();
  else refreshCards();
});

/** Update the tab's counter from the `frames` of an `inbox` event, and reload the inbox if it is open. */
export function handleInboxEvent({ frames }) {
  setText(getElement("inbox-count"), frames.length ? String(frames.length) : "");
  loadInbox();
}

function refreshCards() {
  const groups = Map.groupBy(queuedFrames.values(), ({ group }) => group);
  displayedGroups = [...groups.values()].sort((first, second) => second.length - first.length);
  outcomes.clear();
  deselectedIds.clear();
  renderInbox();
}

function getImageUrl(frameId) {
  return `v1/inbox/${frameId}/picture`;
}

function getUnresolvedIds(frames = displayedGroups.flat()) {
  return frames.map(({ id }) => id).filter((id) => queuedFrames.has(id));
}

function getSelectedIds(frames = displayedGroups.flat()) {
  return getUnresolvedIds(frames).filter((id) => !deselectedIds.has(id));
}

function getDismissedIds() {
  const frameIds = displayedGroups.flat().map(({ id }) => id);
  return frameIds.filter((id) => !queuedFrames.has(id) && outcomes.get(id)?.dismissedIds);
}

function requireSelection(frameIds) {
  if (frameIds.length === 0) throw new Error("No image is selected. Press an image to select it.");
  return frameIds;
}

/** Record the `outcome` of `frameIds`. The rest of their group is selected again, for the next label. */
function resolveFrames(frameIds, outcome) {
  for (const id of frameIds) outcomes.set(id, outcome);
  for (const frames of displayedGroups.filter((group) => group.some(({ id }) => frameIds.includes(id)))) {
    for (const { id } of frames) if (!frameIds.includes(id)) deselectedIds.delete(id);
  }
  renderInbox();
}

async function labelFrames(frameIds, target) {
  const { change: changeId } = await addServerImages("v1/inbox", { frame: frameIds }, target);
  resolveFrames(frameIds, { label: target.label, changeId });
}

function restoreFrames(frameIds) {
  return sendChange("PUT", "v1/inbox", { frame: frameIds });
}

async function dismissFrames(frameIds) {
  await sendChange("DELETE", "v1/inbox", { frame: frameIds });
  resolveFrames(frameIds, { dismissedIds: frameIds });
}

function describeOutcome(frameId) {
  const outcome = outcomes.get(frameId);
  if (!outcome) return { text: "No longer in the inbox." };
  if (!outcome.dismissedIds) return describeLabeling(outcome);
  return { text: "Dismissed.", undoText: "Bring back", undoAction: () => restoreFrames(outcome.dismissedIds) };
}

function describeOrigins(frames) {
  const origins = new Set(frames.map(({ camera, region }) => formatCameraRegion(camera, region)));
  return origins.size === 1 ? [...origins][0] : "the inbox";
}

function createFrameToggle({ id }) {
  function toggleSelection() {
    if (!deselectedIds.delete(id)) deselectedIds.add(id);
    renderInbox();
  }
  return createButton(createThumbnail(getImageUrl(id)), toggleSelection, { className: "frame-toggle" });
}

function updateFrameToggle(button, displayedFrame) {
  const { id, time, prediction } = queuedFrames.get(displayedFrame.id) ?? displayedFrame;
  const isQueued = queuedFrames.has(id);
  const predictionText = prediction.label === null ? formatReason(prediction) : formatLabel(prediction.label);
  button.title = `${formatTime(time)}: ${isQueued ? predictionText : describeOutcome(id).text}`;
  button.ariaPressed = isQueued && !deselectedIds.has(id);
  setEnabled(button, isQueued);
}

function createGroupCard(frames) {
  function captureSubject() {
    const frameIds = requireSelection(getSelectedIds(frames));
    const addExamples = (target) => labelFrames(frameIds, target);
    return { imageUrl: getImageUrl(frameIds[0]), origin: describeOrigins(frames), addExamples };
  }
  const isGroup = frames.length > 1;
  const images = isGroup
    ? createElement("div", { className: "group-images", role: "group", ariaLabel: "Images to label" })
    : createThumbnail(getImageUrl(frames[0].id));
  const handleDismiss = createActionHandler(() => dismissFrames(requireSelection(getSelectedIds(frames))));
  const dismissButton = createButton("×", handleDismiss, {
    className: "close-button",
    ariaLabel: "Dismiss",
    title: "Dismiss",
  });
  return createCard(images, captureSubject, dismissButton);
}

/** Return the candidates of `frames`, ordered by how often they rank first or second. */
function rankCandidates(frames) {
  const votes = new Map();
  for (const { prediction } of frames) {
    for (const [rank, { label }] of prediction.candidates.slice(0, 2).entries()) {
      votes.set(label, (votes.get(label) ?? 0) + 2 - rank);
    }
  }
  return [...votes].sort((first, second) => second[1] - first[1]).map(([label]) => ({ label }));
}

/** Return why most of `frames` are unknown, or "" if no one reason applies to most. */
function describeCommonReason(frames) {
  const unknownFrames = frames.filter(({ prediction }) => prediction.label === null);
  const groups = Map.groupBy(unknownFrames, ({ prediction }) => formatReason(prediction));
  return [...groups].find(([, group]) => 2 * group.length > frames.length)?.[0] ?? "";
}

function updateGroupCard(card, displayedFrames) {
  const frames = displayedFrames.map((frame) => queuedFrames.get(frame.id) ?? frame);
  const [{ time, prediction }] = frames;
  const isGroup = frames.length > 1;
  const lastResolvedId = [...outcomes.keys()].findLast((id) => frames.some((frame) => frame.id === id));
  if (isGroup) {
    renderList(card.querySelector(".group-images"), frames, {
      getKey: ({ id }) => id,
      createItem: createFrameToggle,
      updateItem: updateFrameToggle,
    });
  }
  updateCard(card, {
    prediction,
    title: isGroup ? `${frames.length} similar images` : undefined,
    details: isGroup
      ? [`${getSelectedIds(frames).length} selected`, describeCommonReason(frames)]
      : [describeOrigins(frames), formatTime(time)],
    suggestedLabels: getSuggestedLabels({ candidates: rankCandidates(frames) }),
    outcome: getUnresolvedIds(frames).length ? null : describeOutcome(lastResolvedId),
  });
}

function renderInbox() {
  const cardList = getElement("inbox-frames");
  const loadingText = state.loadErrors.has("The inbox") ? "" : "Loading…";
  cardList.dataset.empty = isLoaded ? EMPTY_TEXT : loadingText;
  cardList.ariaBusy = !isLoaded;
  renderList(cardList, displayedGroups, {
    getKey: (frames) => frames.map(({ id }) => id),
    createItem: createGroupCard,
    updateItem: updateGroupCard,
  });
  const unresolvedCount = getUnresolvedIds().length;
  const dismissedCount = getDismissedIds().length;
  const newCount = isLoaded ? queuedFrames.size - unresolvedCount : 0;

  const refreshButton = getElement("refresh-inbox");
  setText(refreshButton, newCount ? `Show ${newCount} new` : "Clear resolved");
  refreshButton.classList.toggle("primary", newCount > 0);
  setEnabled(refreshButton, newCount > 0 || unresolvedCount < displayedGroups.flat().length);

  const dismissButton = getElement("dismiss-all");
  setText(dismissButton, unresolvedCount === 0 && dismissedCount > 0 ? "Bring all back" : "Dismiss all");
  setEnabled(dismissButton, unresolvedCount > 0 || dismissedCount > 0);
  setEnabled(getElement("label-all"), getSelectedIds().length > 0);
}

async function labelAll() {
  const frameIds = getSelectedIds();
  const title = `Teach ${formatCount(frameIds.length, "image")} as…`;
  const label = await pickClass({ title, description: describeTargetDomain() });
  if (label !== undefined) await labelFrames(frameIds, createTarget(label, "the inbox"));
}

async function dismissOrRestoreAll() {
  const frameIds = getUnresolvedIds();
  if (frameIds.length === 0) {
    await restoreFrames(getDismissedIds());
    return;
  }
  await dismissFrames(frameIds);
  showSuccess(`Dismissed ${formatCount(frameIds.length, "frame")}.`);
}

/** Subscribe the inbox to the state, and bind its buttons. */
export function initializeInbox() {
  subscribeToState(["route"], () => {
    isLoaded = false;
    displayedGroups = [];
    renderInbox();
  });
  subscribeToState(["route", "contents"], loadInbox);
  subscribeToState(["targetLabel", "history", "loadErrors"], renderInbox);
  getElement("label-all").onclick = createActionHandler(labelAll);
  getElement("refresh-inbox").onclick = refreshCards;
  getElement("dismiss-all").onclick = createActionHandler(dismissOrRestoreAll);
}
