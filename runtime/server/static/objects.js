/** @file Object detection: the boxes of the visible objects, the counts, and a card for each recent object. */

import { fetchResource, sendChange } from "./api.js";
import { confirmAction } from "./dialogs.js";
import { createElement, createThumbnail, getElement, PagedList, renderList, setText, trackInteraction } from "./dom.js";
import {
  formatCameraRegion,
  formatCount,
  formatDateTime,
  formatLabel,
  formatNumber,
  formatTime,
  quoteName,
} from "./formatting.js";
import {
  addServerImages,
  CAPTURE_FRAME_COUNT,
  createCard,
  describeLabeling,
  getSuggestedLabels,
  updateCard,
} from "./labeling.js";
import { getVisibleObjects } from "./live-view.js";
import { createActionHandler, createLoader, showSuccess } from "./notifications.js";
import { positionOverlay } from "./regions.js";
import {
  getRegionKey,
  getSelectedCamera,
  getSelectedRegion,
  getTrackedObjects,
  isConnected,
  state,
  subscribeToState,
} from "./state.js";

const MAX_CARD_COUNT = 4;

const isUserInteracting = trackInteraction(getElement("recent-objects"));
const countList = new PagedList(getElement("counts"), {
  getKey: ({ label }) => label,
  createItem: createCountBadge,
  updateItem: (badge, { count }) => setText(badge.firstChild, formatNumber(count)),
  pageSize: 12,
});
// Each list of objects records the scope in which its ids are valid.
let finishedTracks = { scope: null, objects: [] };
let displayedCards = { scope: null, objects: [] };

function getTrackingScope() {
  return `${state.connectionId}/${state.source}/${getSelectedCamera()?.find}`;
}

const loadFinishedTracks = createLoader("The latest objects", async () => {
  if (getSelectedCamera()?.find) {
    const scope = getTrackingScope();
    const { verdicts } = await fetchResource(`v1/cameras/${state.source}/objects`);
    finishedTracks = { scope, objects: verdicts };
  }
  renderCards();
});

function renderBoxes() {
  renderList(getElement("objects"), getSelectedCamera()?.size ? getVisibleObjects() : [], {
    getKey: ({ id }) => id,
    createItem: () => createElement("div", {}, createElement("span")),
    updateItem(element, { box, label, confidence }) {
      element.className = label ? "object known" : "object";
      setText(element.firstChild, confidence === null ? "" : formatLabel(label, "unknown"));
      positionOverlay(element, box);
    },
  });
}

function createCountBadge({ label }) {
  const className = label === null ? "badge" : "badge success";
  return createElement("span", { className }, createElement("b"), ` ${formatLabel(label, "unknown")}`);
}

function renderCounts() {
  getElement("detection-panel").hidden = !getSelectedCamera()?.find;
  const region = getSelectedRegion();
  const regionCounts = isConnected() && region && state.counts.get(getRegionKey(state.source, region.name));
  getElement("download-counts").href = `v1/cameras/${state.source}/counts`;
  setText(getElement("counts-start"), regionCounts ? `since ${formatDateTime(1000 * regionCounts.since)}` : "");
  if (!regionCounts) {
    setText(getElement("object-total"), "Objects");
    countList.setItems([]);
    return;
  }
  const { total, unknown, labels } = regionCounts;
  const totalText = formatCount(total, "object");
  setText(getElement("object-total"), region.box ? `${totalText} in ${region.name}` : totalText);
  const counts = Object.entries(labels).map(([label, count]) => ({ label, count }));
  if (unknown) counts.unshift({ label: null, count: unknown });
  countList.setItems(counts);
}

function createObjectCard({ id, region }) {
  const { source, connectionId } = state;
  const subject = {
    // A restarted server reuses object ids, so the query string keeps the browser from reusing an old image.
    imageUrl: `v1/cameras/${source}/objects/${id}/picture?${connectionId}`,
    origin: formatCameraRegion(source, region),
    async addExamples(target) {
      if (connectionId !== state.connectionId) {
        throw new Error("Nothing was learned: the connection was lost after this object was detected.");
      }
      const query = { object: id, frames: CAPTURE_FRAME_COUNT };
      const result = await addServerImages(`v1/cameras/${source}/examples`, query, target);
      card.labeling = { label: target.label, changeId: result.change };
      renderCards();
    },
  };
  const card = createCard(createThumbnail(subject.imageUrl), () => subject);
  return card;
}

function getOutcome(labeling) {
  const isUndone = state.history.changes.some(({ id, undone }) => id === labeling.changeId && undone);
  return isUndone ? null : describeLabeling(labeling);
}

function isTracked(objectId) {
  return getTrackedObjects().some(({ id }) => id === objectId);
}

/** Render the cards. With `hasClassChange`, even frozen buttons are updated, because they may name a former class. */
function renderCards({ hasClassChange = false } = {}) {
  const scope = getTrackingScope();
  const visibleObjects = getVisibleObjects().filter(({ confidence }) => confidence !== null);
  const finishedObjects = finishedTracks.scope === scope ? finishedTracks.objects : [];
  const objectsById = new Map([...visibleObjects.reverse(), ...finishedObjects].map((object) => [object.id, object]));
  const previousObjects = displayedCards.scope === scope ? displayedCards.objects : [];

  // During an interaction only the text of the cards changes. Their order and their buttons are frozen.
  const isFrozen = previousObjects.length > 0 && isUserInteracting();
  if (!isFrozen) {
    // An object that has just left the frame keeps its card until its track finishes.
    const missingObjects = previousObjects.filter(({ id, time }) => !time && !objectsById.has(id) && isTracked(id));
    displayedCards = { scope, objects: [...missingObjects, ...objectsById.values()].slice(0, MAX_CARD_COUNT) };
  }

  function updateObjectCard(card, displayedObject) {
    const object = objectsById.get(displayedObject.id) ?? displayedObject;
    const visibility = objectsById.has(object.id) ? "in view" : "seen earlier";
    updateCard(card, {
      prediction: object,
      details: [
        object.time ? `left at ${formatTime(object.time)}` : visibility,
        getSelectedCamera().regions.length > 1 && object.region,
        state.targetDomain && `goes to the domain ${quoteName(state.targetDomain)}`,
      ],
      suggestedLabels: isFrozen && !hasClassChange ? null : getSuggestedLabels(object),
      outcome: card.labeling && getOutcome(card.labeling),
    });
  }

  renderList(getElement("recent-objects"), displayedCards.objects, {
    getKey: ({ id }) => [scope, id],
    createItem: createObjectCard,
    updateItem: updateObjectCard,
  });
}

async function markSceneEmpty() {
  const { source } = state;
  await sendChange("PUT", `v1/cameras/${source}/empty`);
  showSuccess(`The current frame of camera ${source} is now its empty scene.`);
}

async function resetCounts() {
  const { source } = state;
  const isConfirmed = await confirmAction({
    title: `Count from zero at camera ${source}?`,
    description: "This cannot be undone.",
    submitText: "Reset counts",
  });
  if (!isConfirmed) return;
  await sendChange("DELETE", `v1/cameras/${source}/counts`);
  showSuccess(`Camera ${source} counts from zero.`);
}

/** Subscribe the detection views to the state, and bind their buttons. */
export function initializeObjects() {
  subscribeToState(["objects", "cameras", "source", "connectionStatus"], renderBoxes);
  subscribeToState(["counts", "cameras", "source", "selectedRegions", "connectionStatus"], renderCounts);
  subscribeToState(["counts", "cameras", "source"], loadFinishedTracks);
  subscribeToState(
    ["objects", "cameras", "source", "connectionStatus", "serverTime", "targetLabel", "targetDomain"],
    renderCards,
  );
  subscribeToState(["contents"], () => renderCards({ hasClassChange: true }));
  getElement("mark-empty").onclick = createActionHandler(markSceneEmpty);
  getElement("reset-counts").onclick = createActionHandler(resetCounts);
}
