/** @file Modal dialogs: a searchable picker and a prompt. A canceled dialog resolves to undefined. */

import { getExampleImageUrl } from "./api.js";
import { createButton, createThumbnail, createTitleBlock, getElement, PagedList } from "./dom.js";
import {
  createNameMatcher,
  formatCount,
  formatLabel,
  isReservedName,
  normalizeForSearch,
  quoteName,
} from "./formatting.js";
import { NEGATIVE_LABEL, state, subscribeToState } from "./state.js";

const NEGATIVE_OPTION = { value: NEGATIVE_LABEL, text: "None of these", caption: "It should be classified as unknown" };
const AUTOMATIC_DOMAIN_OPTION = { value: "", text: "Automatic", caption: "The domain that each image resembles most" };

const pickerInput = getElement("picker-input");
const promptInput = getElement("prompt-input");
const optionList = new PagedList(getElement("picker-options"), { createItem: createOptionButton, pageSize: 30 });
let pickerConfig = null;
let activeDialog = null; // { dialog, resolve }

function openDialog(dialog) {
  closeDialog(undefined);
  return new Promise((resolve) => {
    activeDialog = { dialog, resolve };
    dialog.showModal();
  });
}

function closeDialog(result) {
  if (!activeDialog) return;
  const { dialog, resolve } = activeDialog;
  activeDialog = null;
  dialog.close();
  resolve(result);
}

function readName(input) {
  return input.value.trim().normalize("NFC");
}

function createOptionButton({ value, text, caption, imageUrl }) {
  const thumbnail = imageUrl && createThumbnail(imageUrl);
  const button = createButton(thumbnail, () => closeDialog(value), { className: "entry" });
  button.append(createTitleBlock(text, caption));
  return button;
}

/** Return the options that match the input. Enter selects the first, so the typed name precedes partial matches. */
function getMatchingOptions() {
  const { kind, getOptions, pinnedOptions, allowNew } = pickerConfig;
  const query = readName(pickerInput);
  const isMatch = createNameMatcher(query);
  const partialMatches = getOptions().filter(({ text }) => isMatch(text));
  if (!query) return [...pinnedOptions, ...partialMatches];

  const normalizedQuery = normalizeForSearch(query);
  const exactMatches = partialMatches.filter(({ text }) => text === query);
  const isReserved = kind === "class" && isReservedName(query);
  const normalizedMatches = [...partialMatches, ...pinnedOptions].filter(
    ({ text, value }) => normalizeForSearch(text) === normalizedQuery || (isReserved && value === NEGATIVE_LABEL),
  );
  const isNewName = allowNew && exactMatches.length === 0 && !isReserved;
  const newOptions = isNewName ? [{ value: query, text: `New ${kind} ${quoteName(query)}` }] : [];
  return [...new Set([...exactMatches, ...normalizedMatches, ...newOptions, ...partialMatches])];
}

function openPicker(config) {
  pickerConfig = config;
  const { title, description = "", imageUrl, kind, allowNew } = config;
  getElement("picker-title").textContent = title;
  getElement("picker-description").textContent = description;
  getElement("picker-image").replaceChildren();
  if (imageUrl) getElement("picker-image").append(createThumbnail(imageUrl, "The image to label"));
  pickerInput.value = "";
  pickerInput.placeholder = allowNew ? `Find or name a ${kind}` : `Find a ${kind}`;
  getElement("picker-options").replaceChildren();
  optionList.setItems(getMatchingOptions(), { resetPaging: true });
  return openDialog(getElement("picker"));
}

function createClassOption({ label, examples }) {
  const hash = state.thumbnails.get(label);
  const imageUrl = hash && getExampleImageUrl(hash);
  return { value: label, text: formatLabel(label), caption: formatCount(examples, "image"), imageUrl };
}

/**
 * Ask the user to select a class.
 * @param {object} options
 * @param {string} options.title
 * @param {string} [options.description]
 * @param {string} [options.imageUrl] The image that is being labeled.
 * @param {?string} [options.excludedLabel] A label that is not offered.
 * @param {boolean} [options.existingOnly] Offer neither a new class nor "None of these".
 * @returns {Promise<string | null | undefined>} A label, `NEGATIVE_LABEL`, or undefined if the user cancels.
 */
export function pickClass({ title, description, imageUrl, excludedLabel, existingOnly = false }) {
  const allowNegative = !existingOnly && excludedLabel !== NEGATIVE_LABEL;
  return openPicker({
    title,
    description,
    imageUrl,
    kind: "class",
    getOptions: () => state.contents.classes.filter(({ label }) => label !== excludedLabel).map(createClassOption),
    pinnedOptions: allowNegative ? [NEGATIVE_OPTION] : [],
    allowNew: !existingOnly,
  });
}

/**
 * Ask the user which of two classes keeps its name when they are joined.
 * @param {string[]} labels The two classes.
 * @returns {Promise<string | undefined>} One of `labels`, or undefined if the user cancels.
 */
export function pickSurvivingClass(labels) {
  return openPicker({
    title: `Join ${labels.map(quoteName).join(" and ")}?`,
    description: "They become one class with the images of both. Choose the name that it keeps.",
    kind: "class",
    getOptions: () => state.contents.classes.filter(({ label }) => labels.includes(label)).map(createClassOption),
    pinnedOptions: [],
  });
}

/**
 * Ask the user to select the domain of new examples.
 * @returns {Promise<string | undefined>} A name, "" for automatic lookup, or undefined if the user cancels.
 */
export function pickDomain() {
  return openPicker({
    title: "Which domain do new images go to?",
    description: "A domain is a setting in which things look different, such as night, or another camera.",
    kind: "domain",
    getOptions: () => state.contents.domains.map(({ name }) => ({ value: name, text: name })),
    pinnedOptions: [AUTOMATIC_DOMAIN_OPTION],
    allowNew: true,
  });
}

function openPrompt({ title, description = "", submitText, initialValue }) {
  getElement("prompt-title").textContent = title;
  getElement("prompt-description").textContent = description;
  getElement("prompt-submit").textContent = submitText;
  promptInput.value = initialValue ?? "";
  promptInput.hidden = initialValue === undefined;
  promptInput.disabled = promptInput.hidden; // A hidden required input would block the submission.
  const result = openDialog(getElement("prompt"));
  promptInput.select();
  return result;
}

/** Ask for a replacement of `currentName` in a dialog headed `title`. Resolves to the new name or to undefined. */
export function promptForName(title, currentName) {
  return openPrompt({ title, submitText: "Rename", initialValue: currentName });
}

/** Show `title`, `description` and a `submitText` button. Resolves to true, or to undefined if the user cancels. */
export function confirmAction({ title, description, submitText }) {
  return openPrompt({ title, description, submitText });
}

function handlePickerKey(event) {
  const offset = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (!offset) return;
  const controls = [pickerInput, ...getElement("picker-options").children];
  controls[controls.indexOf(document.activeElement) + offset]?.focus();
  event.preventDefault();
}

/** Bind the event handlers of both dialogs. */
export function initializeDialogs() {
  subscribeToState(["contents"], () => {
    if (getElement("picker").open) optionList.setItems(getMatchingOptions());
  });
  pickerInput.oninput = () => optionList.setItems(getMatchingOptions(), { resetPaging: true });
  getElement("picker").onkeydown = handlePickerKey;
  getElement("picker-form").onsubmit = (event) => {
    event.preventDefault();
    const [firstOption] = getMatchingOptions();
    if (readName(pickerInput) && firstOption) closeDialog(firstOption.value);
  };
  getElement("prompt-form").onsubmit = (event) => {
    event.preventDefault();
    closeDialog(promptInput.hidden ? true : readName(promptInput));
  };
  for (const dialog of document.querySelectorAll("dialog")) {
    dialog.querySelector(".cancel").onclick = () => closeDialog(undefined);
    dialog.onclose = () => {
      // The close event is asynchronous, so the next dialog may already be open.
      if (!document.querySelector("dialog[open]")) closeDialog(undefined);
    };
  }
}
