/** @file Undo, redo, the history list, and the backup and purge controls. */

import { sendChangeForResult } from "./api.js";
import { confirmAction } from "./dialogs.js";
import {
  createButton,
  createElement,
  createTitleBlock,
  getElement,
  PagedList,
  setEnabled,
  setText,
  suppressClicks,
} from "./dom.js";
import { capitalizeText, formatCount, formatDateTime, joinDetails } from "./formatting.js";
import { formatChange } from "./messages.js";
import { createActionHandler, showSuccess } from "./notifications.js";
import { state, subscribeToState } from "./state.js";

const historyList = new PagedList(getElement("history-list"), { createItem: createHistoryRow, pageSize: 10 });

/** Undo the change with `changeId`. The id is explicit, because another client may have made a newer change. */
export async function undoChange(changeId) {
  const change = await sendChangeForResult("POST", "v1/undo", { change: changeId });
  showSuccess(`Undone: ${formatChange(change)}.`);
}

async function redoChange(changeId) {
  const change = await sendChangeForResult("POST", "v1/redo", { change: changeId });
  showSuccess(`Redone: ${formatChange(change)}.`);
}

function createHistoryRow(change) {
  const { id, time, undone } = change;
  const isReversible = undone ? change.can_redo : change.can_undo;
  const handleClick = createActionHandler(() => (undone ? redoChange(id) : undoChange(id)));
  return createElement(
    "div",
    { className: undone ? "entry undone" : "entry" },
    createTitleBlock(
      capitalizeText(formatChange(change)),
      joinDetails([undone && "Undone", change.purged && "Erased", formatDateTime(time)]),
    ),
    isReversible && createButton(undone ? "Redo" : "Undo", handleClick, { className: "small requires-write" }),
  );
}

function renderHeaderButton(button, verb, change) {
  const changeId = change?.id ?? "";
  if (button.dataset.changeId !== changeId) suppressClicks(button);
  button.dataset.changeId = changeId;
  button.title = change ? `${verb}: ${formatChange(change)}` : `Nothing to ${verb.toLowerCase()}`;
  setEnabled(button, Boolean(change));
}

function renderHistory() {
  const { changes, undo, redo } = state.history;
  renderHeaderButton(getElement("undo"), "Undo", undo);
  renderHeaderButton(getElement("redo"), "Redo", redo);
  setText(getElement("last-change"), undo ? `Last change: ${formatChange(undo)}` : "");
  historyList.setItems(changes.filter(({ undoes }) => !undoes).reverse());

  const { state: statePath, state_examples: exampleCount } = state.contents;
  setText(getElement("state-summary"), `${formatCount(exampleCount, "image")} taught here, stored in ${statePath}.`);
  setEnabled(getElement("backup"), changes.length > 0);
}

async function purgeExamples() {
  const isConfirmed = await confirmAction({
    title: "Erase removed images permanently?",
    description: "Images that were removed, deleted or undone are erased. They cannot be restored.",
    submitText: "Erase",
  });
  if (!isConfirmed) return;
  const { examples } = await sendChangeForResult("POST", "v1/purge");
  showSuccess(`Erased ${formatCount(examples, "image")} permanently.`);
}

/** Subscribe the history views to the state, and bind their buttons. */
export function initializeHistory() {
  subscribeToState(["history"], renderHistory);
  const undoButton = getElement("undo");
  const redoButton = getElement("redo");
  undoButton.onclick = createActionHandler(() => undoChange(undoButton.dataset.changeId));
  redoButton.onclick = createActionHandler(() => redoChange(redoButton.dataset.changeId));
  getElement("purge").onclick = createActionHandler(purgeExamples);
}
