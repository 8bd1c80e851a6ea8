/** @file The class and domain lists, and the detail view of one class, one domain or the negative examples. */

import { fetchResource, getExampleImageUrl, sendChange, sendChangeForResult } from "./api.js";
import { pickClass, promptForName } from "./dialogs.js";
import {
  createButton,
  createElement,
  createThumbnail,
  createTitleBlock,
  getElement,
  PagedList,
  renderList,
  setText,
} from "./dom.js";
import {
  createNameMatcher,
  formatCount,
  formatLabel,
  formatNumber,
  isReservedName,
  quoteLabel,
  quoteName,
} from "./formatting.js";
import { relabelExample, relabelNegatives } from "./labeling.js";
import { formatMessage } from "./messages.js";
import { createActionHandler, createLoader, showSuccess } from "./notifications.js";
import {
  buildRouteUrl,
  findClass,
  findDomain,
  getActiveTab,
  NEGATIVE_LABEL,
  state,
  subscribeToState,
  updateState,
} from "./state.js";
import { chooseFiles } from "./teach-panel.js";

const collator = new Intl.Collator(undefined, { numeric: true });
const classList = new PagedList(getElement("class-list"), {
  getKey: ({ label, examples }) => [label, examples, state.thumbnails.get(label)],
  createItem: ({ label, examples }) => createClassLink(label, formatCount(examples, "image")),
});
const exampleList = new PagedList(getElement("examples"), {
  getKey: ({ hash, label }) => [hash, label, state.route.has("domain")],
  createItem: createExampleTile,
  pageSize: 24,
});
let loadedExamples = { route: "", examples: [] };

/** Return the URL fragment of the detail view of `label`, which may be `NEGATIVE_LABEL`. */
export function getClassUrl(label) {
  return buildRouteUrl(label === NEGATIVE_LABEL ? { tab: "classes", none: "" } : { tab: "classes", class: label });
}

function createClassThumbnail(label) {
  const hash = state.thumbnails.get(label);
  if (hash) return createThumbnail(getExampleImageUrl(hash));
  const initial = label === NEGATIVE_LABEL ? "∅" : [...label.trim()][0].toUpperCase();
  return createElement("i", { className: "thumbnail", ariaHidden: true }, initial);
}

/** Create a list entry with `caption` that opens the class `label`, and accepts dropped images for it. */
export function createClassLink(label, caption) {
  return createElement(
    "a",
    { className: "entry", href: getClassUrl(label), dropLabel: label },
    createClassThumbnail(label),
    createTitleBlock(formatLabel(label), caption),
  );
}

/** Order classes with examples from this device first, then by label. */
function compareClasses(first, second) {
  return Number(second.taught > 0) - Number(first.taught > 0) || collator.compare(first.label, second.label);
}

function renderClassList({ resetPaging = false } = {}) {
  const { classes, none_examples: negativeCount } = state.contents;
  const entries = [...classes].sort(compareClasses);
  if (negativeCount) entries.unshift({ label: NEGATIVE_LABEL, examples: negativeCount });
  getElement("class-list").dataset.empty = entries.length ? "No class name matches." : "No class has been taught yet.";
  const isMatch = createNameMatcher(getElement("class-filter").value);
  const matchingEntries = entries.filter(({ label }) => isMatch(label ?? "none of these"));
  classList.setItems(matchingEntries, { resetPaging });
}

function describeDomain({ classes, examples, missing }) {
  const size = `${formatCount(classes, "class")}, ${formatCount(examples, "image")}`;
  if (!missing) return size;
  return `${size}. Not in use until it has ${formatCount(missing, "more class")} known from other domains`;
}

function createDomainLink(domain) {
  const href = buildRouteUrl({ tab: "more", domain: domain.name });
  return createElement("a", { className: "entry", href }, createTitleBlock(domain.name, describeDomain(domain)));
}

function renderContents() {
  const { classes, domains, warnings } = state.contents;
  setText(getElement("class-count"), classes.length ? formatNumber(classes.length) : "");
  renderClassList();
  renderList(getElement("state-warnings"), warnings.map(formatMessage), {
    createItem: (text) => createElement("p", { className: "warning" }, text),
  });
  renderList(getElement("domain-list"), domains, { createItem: createDomainLink });
}

async function removeExamples(path, query, description) {
  const { examples } = await sendChangeForResult("DELETE", path, query);
  showSuccess(`Removed ${description}, with ${formatCount(examples, "image")}.`, "Undo restores it.");
  location.replace(buildRouteUrl({ tab: getActiveTab() }));
}

const RENAME_ROUTES = {
  class: { path: "v1/classes", parameter: "label" },
  domain: { path: "v1/domains", parameter: "name" },
};

async function renameItem(kind, oldName) {
  const newName = await promptForName(`Rename the ${kind} ${quoteName(oldName)}`, oldName);
  if (!newName || newName === oldName) return;
  if (kind === "class" && isReservedName(newName)) {
    throw new Error(`${quoteName(newName)} stands for images of no class. Choose another name.`);
  }
  const { path, parameter } = RENAME_ROUTES[kind];
  const { warnings } = await sendChangeForResult("PATCH", path, { [parameter]: oldName, to: newName });
  showSuccess(`Renamed ${quoteName(oldName)} to ${quoteName(newName)}.`, ...warnings.map(formatMessage));
}

/** Merge the class `label` into the class `into`, and show the result. */
export async function joinClasses(label, into) {
  const { examples } = await sendChangeForResult("POST", "v1/classes/join", { label, into });
  showSuccess(`Joined ${quoteName(label)}, with ${formatCount(examples, "image")}, into ${quoteName(into)}.`);
}

/** Delete `example`, which has a `hash` and a `label`, and show the result. */
export async function deleteExample(example) {
  await sendChange("DELETE", "v1/examples", { example: example.hash });
  showSuccess(`Deleted an image of ${quoteLabel(example.label)}.`, "Undo restores it.");
}

/** Ask for another class for `example`, which has a `hash` and a `label`, and move it there. */
export async function promptToRelabel(example) {
  const imageUrl = getExampleImageUrl(example.hash);
  const label = await pickClass({ title: "What is this?", imageUrl, excludedLabel: example.label });
  if (label !== undefined) await relabelExample(example.hash, label);
}

/**
 * @typedef {object} Detail The content of the detail view.
 * @property {string} title
 * @property {?string} [label] The label that dropped images get. A domain has none.
 * @property {number} [exampleCount] Zero or undefined if the class or domain no longer exists.
 * @property {string} [summary] Replaces the default summary, which is the example count.
 * @property {{path: string, query?: object}} examplesRequest
 * @property {Array<{text: string, action: Function, className?: string}>} buttons
 */

function getAddButtons(label) {
  function openTeachPanel() {
    updateState({ targetLabel: label });
    location.hash = "";
    getElement("capture").focus();
  }
  return [
    { text: "Add images", action: () => chooseFiles(label) },
    { text: "Teach from camera", action: openTeachPanel },
  ];
}

function getClassDetail(label) {
  async function promptToJoin() {
    const title = `Join ${quoteName(label)} into…`;
    const description = "The class that you choose keeps its name, and gets the images of both.";
    const into = await pickClass({ title, description, excludedLabel: label, existingOnly: true });
    if (into) await joinClasses(label, into);
  }
  const removeClass = () => removeExamples("v1/classes", { label }, `the class ${quoteName(label)}`);
  return {
    title: formatLabel(label),
    label,
    exampleCount: findClass(label)?.examples,
    examplesRequest: { path: "v1/examples", query: { label } },
    buttons: [
      ...getAddButtons(label),
      { text: "Rename", action: () => renameItem("class", label) },
      { text: "Join into…", action: promptToJoin },
      { text: "Remove class", action: removeClass, className: "danger" },
    ],
  };
}

function getNegativesDetail() {
  async function promptForClass() {
    const label = await pickClass({ title: "Give these images a class", excludedLabel: NEGATIVE_LABEL });
    if (!label) return;
    await relabelNegatives(label);
    location.replace(getClassUrl(label));
  }
  const removeNegatives = () => removeExamples("v1/examples/none", {}, quoteLabel(NEGATIVE_LABEL));
  const exampleCount = state.contents.none_examples;
  return {
    title: "None of these",
    label: NEGATIVE_LABEL,
    exampleCount,
    summary: `${formatCount(exampleCount, "image")}. These and similar images are classified as unknown`,
    examplesRequest: { path: "v1/examples/none" },
    buttons: [
      ...getAddButtons(NEGATIVE_LABEL),
      { text: "Give them a class…", action: promptForClass },
      { text: "Remove all", action: removeNegatives, className: "danger" },
    ],
  };
}

function getDomainDetail(name) {
  const domain = findDomain(name);
  const removeDomain = () => removeExamples("v1/domains", { name }, `the domain ${quoteName(name)}`);
  return {
    title: `Domain ${quoteName(name)}`,
    exampleCount: domain?.examples,
    summary: domain && describeDomain(domain),
    examplesRequest: { path: "v1/examples", query: { domain: name } },
    buttons: [
      { text: "Rename", action: () => renameItem("domain", name) },
      { text: "Remove domain", action: removeDomain, className: "danger" },
    ],
  };
}

/** Return the `Detail` that the current route selects, or null. */
function getOpenDetail() {
  const { route, contents } = state;
  if (!contents) return null;
  if (route.has("class")) return getClassDetail(route.get("class"));
  if (route.has("domain")) return getDomainDetail(route.get("domain"));
  return route.has("none") ? getNegativesDetail() : null;
}

function createExampleTile(example) {
  const caption = state.route.has("domain") ? formatLabel(example.label) : example.name;
  const handleDelete = createActionHandler(() => deleteExample(example));
  const handleMove = createActionHandler(() => promptToRelabel(example));
  return createElement(
    "figure",
    { className: "example" },
    createThumbnail(getExampleImageUrl(example.hash), example.name),
    createButton("×", handleDelete, {
      className: "close-button requires-write",
      ariaLabel: "Delete this image",
      title: "Delete",
    }),
    createElement("figcaption", { title: caption }, caption || "From a camera"),
    createButton("Move…", handleMove, {
      className: "small requires-write",
      ariaLabel: "Move this image to another class",
    }),
  );
}

function summarizeDetail({ exampleCount, summary }, unstoredCount) {
  if (!exampleCount) return "This no longer exists: it was renamed or removed.";
  const text = `${summary ?? formatCount(exampleCount, "image")}.`;
  return unstoredCount > 0 ? `${text} This device has no copy of ${formatNumber(unstoredCount)} of them.` : text;
}

function renderDetail() {
  const detail = getOpenDetail();
  if (!detail) return;
  const { title, label, exampleCount, buttons } = detail;
  const isLoaded = loadedExamples.route === String(state.route);
  const examples = isLoaded && exampleCount ? loadedExamples.examples : [];
  setText(getElement("detail-title"), title);
  setText(getElement("detail-summary"), summarizeDetail(detail, isLoaded ? exampleCount - examples.length : 0));
  getElement("back").href = buildRouteUrl({ tab: getActiveTab() });
  getElement("detail").dropLabel = exampleCount ? label : undefined;
  getElement("detail-domain").hidden = !exampleCount || typeof label !== "string";
  renderList(getElement("detail-actions"), exampleCount ? buttons : [], {
    getKey: ({ text }) => [text, title],
    createItem: ({ text, action, className = "" }) => createButton(text, createActionHandler(action), { className }),
  });
  exampleList.setItems(examples, { resetPaging: !isLoaded });
}

const loadExamples = createLoader("The images", async () => {
  const detail = getOpenDetail();
  if (!detail?.exampleCount) return;
  const route = String(state.route);
  let examples = [];
  try {
    ({ examples } = await fetchResource(detail.examplesRequest.path, detail.examplesRequest.query));
  } catch (error) {
    if (error.status !== 404) throw error; // A 404 means that another client has just removed the class.
  }
  loadedExamples = { route, examples: examples.filter((example) => example.has_picture).reverse() };
  renderDetail();
});

/** Subscribe the lists and the detail view to the state, and bind the search field. */
export function initializeClasses() {
  subscribeToState(["contents"], renderContents);
  subscribeToState(["route", "contents"], renderDetail);
  subscribeToState(["route", "contents"], loadExamples);
  getElement("class-filter").oninput = () => renderClassList({ resetPaging: true });
}
