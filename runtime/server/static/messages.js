/**
 * @file The page's text for the server's errors, warnings and history entries, selected by their stable `code`.
 *
 * The server's own text is the fallback. A formatter is needed only where that text refers to the command line or
 * the API. Each formatter destructures the message's `fields`; tests/unit/server/test_page_messages.py checks the
 * codes and the field names against the Python source.
 */

import {
  formatCount,
  formatDateTime,
  formatLabels,
  formatMegabytes,
  formatNumber,
  formatPercent,
  quoteName,
} from "./formatting.js";
import { NEGATIVE_LABEL } from "./state.js";

const MESSAGE_FORMATTERS = {
  body_too_large: ({ max_bytes }) => `The request is over this server's limit of ${formatMegabytes(max_bytes)}.`,
  calibration_stale: () =>
    "Classes or domains changed after the calibration, so its precision is no longer verified. " +
    "Calibrate again under Quality.",
  calibration_unusable: ({ domains }) =>
    `The calibration's target can no longer be met, so every answer in ${formatLabels(domains, 3)} is Unknown. ` +
    "Undo the last change, or calibrate again under Quality.",
  camera_moved: ({ camera, time }) =>
    `Camera ${camera} moved on ${formatDateTime(1000 * time)}. Check that it and its regions still show the right part.`,
  camera_not_found: ({ camera }) => `The server no longer has a camera ${quoteName(camera)}.`,
  camera_too_slow: () =>
    "The server is too slow for this camera and skips frames, so it may miss a brief event. " +
    "Use fewer regions, or turn on Find objects.",
  change_not_active: () => "Someone has already undone that change.",
  change_not_undone: () => "Someone has already redone that change.",
  classes_not_calibrated: ({ labels }) =>
    `The calibration has no images of ${formatLabels(labels, 3)}, so it is not verified for them. ` +
    "Calibrate again under Quality.",
  classes_linked: ({ labels }) =>
    `The new bundle also has ${formatLabels(labels)}, so the images taught here were combined with the bundle's. ` +
    "If they are different things, undo that under History.",
  empty_frames_labeled: ({ labels }) =>
    `Checked: the empty frames are classified as ${formatLabels(labels)}. ` +
    "Clear the view, choose “None of these”, and teach from the camera.",
  empty_scene_inferred: () =>
    "These classes share a static background, so an estimate of it was taught as “none of these”. " +
    "Check the answer with nothing in view.",
  example_not_found: () => "That image no longer exists.",
  examples_retracted: ({ count }) =>
    `The bundle still includes ${formatCount(count, "image")} deleted here, until it is trained and exported again.`,
  frame_already_labeled: () => "Someone has already labeled this frame.",
  identifier_invalid: ({ name, kind }) =>
    `${quoteName(name)} is not a valid ${kind} name. Use letters, digits, hyphens and underscores.`,
  image_is_video: ({ name }) => `${name} is a video. Choose images instead.`,
  more_label_errors: ({ count }) => `${formatCount(count, "more label")} may be wrong. They are listed under Quality.`,
  name_collision: ({ kind, names }) =>
    `${formatLabels(names)} were given the same name, but are separate. ` +
    (kind === "class" ? "Rename one, or join them." : "Rename one."),
  name_taken: ({ kind, name }) =>
    `The ${kind} ${quoteName(name)} already exists. ` +
    (kind === "class" ? "Choose another name, or join the two classes." : "Choose another name."),
  object_not_found: ({ camera }) => `Camera ${camera} no longer has the images of that object.`,
  region_outside_frame: ({ camera, region, width, height }) =>
    `Region ${quoteName(region)} extends outside the ${width} × ${height} frame of camera ${camera}. ` +
    "Press Edit regions to move it.",
  sensor_full_scale: () =>
    "Sensor images are read at full scale. The server's administrator can set a range for more contrast.",
  sensor_values_clipped: ({ image_count }) =>
    `In ${formatCount(image_count, "image")}, many values are outside the sensor range, and become black or white. ` +
    "The server's administrator can set a wider range.",
  server_read_only: () => "This server is read-only, so nothing can be changed.",
  too_many_pixels: ({ max_pixel_count }) =>
    `The images exceed this server's limit of ${Math.floor(max_pixel_count / 1e6)} megapixels. Use smaller ones.`,
  too_many_wrong_predictions: ({ min_precision, error_count, answer_count }) =>
    `${formatPercent(min_precision)} correct answers cannot be verified: ` +
    `${formatNumber(error_count)} of the ${formatCount(answer_count, "most confident answer")} are wrong. ` +
    "Teach more images of the confused pairs, or choose a lower percentage.",
  unusual_lighting: ({ labels }) =>
    `The images of ${formatLabels(labels)} differ from all others in lighting or background. If other classes will ` +
    "appear in those conditions too, choose a new domain, and teach a few known classes and these images there.",
};

// Why a prediction is unknown, by its `reason`. Each takes the quoted label of the best candidate.
const REASON_FORMATTERS = {
  calibration_unusable: () => "The calibration cannot be met; see Quality",
  empty_box: () => "The box is empty",
  low_confidence: (label) => `Not sure enough that it is ${label}`,
  low_margin: (label, runnerUp) => `Too close to call between ${label} and ${runnerUp ?? "another class"}`,
  low_score: (label) => `Too unlike the closest class, ${label}`,
  negative_example: () => "Resembles images taught as “none of these”",
  no_classes: () => "No class has been taught yet",
};

const CHANGE_FORMATTERS = {
  add_empty_scene: () => `teach the empty scene as ${formatLabels([NEGATIVE_LABEL])}`,
  add_examples: ({ count, labels, negative, domains }) => {
    if (count === 0) return "teach images that were later erased";
    const text = `teach ${formatCount(count, "image")} as ${formatExampleLabels(labels, negative)}`;
    return domains.length ? `${text} in the domain ${formatLabels(domains)}` : text;
  },
  clear_setting: ({ path }) => describeSetting(path, false),
  delete_examples: ({ count, labels, negative }) => {
    const text = `delete ${formatCount(count, "image")}`;
    return labels.length || negative ? `${text} of ${formatExampleLabels(labels, negative)}` : text;
  },
  follow_run: () => "switch to a bundle from another training run",
  join_classes: ({ name, into }) => `join ${describeName("class", name)} into ${describeName("class", into)}`,
  join_domains: ({ name, into }) => `join ${describeName("domain", name)} into ${describeName("domain", into)}`,
  link_class: ({ name }) => `link ${describeName("class", name)} to the bundle's class of that name`,
  link_domain: ({ name }) => `link ${describeName("domain", name)} to the bundle's domain of that name`,
  merge: ({ count }) => `merge ${formatCount(count, "change")} from another state`,
  multiple: ({ operations }) => operations.map(formatChange).join(", "),
  no_effect: () => "a change with no effect",
  purge: () => "erase removed images permanently",
  remove_class: ({ label }) => `remove ${describeName("class", label)}`,
  remove_domain: ({ domain }) => `remove ${describeName("domain", domain)}`,
  rename_class: ({ old_name, new_name }) => describeRename("class", old_name, new_name),
  rename_domain: ({ old_name, new_name }) => describeRename("domain", old_name, new_name),
  reset_calibration: () => "use the default threshold",
  set_calibration: ({ min_confidence }) =>
    min_confidence ? `answer only when ${formatPercent(min_confidence)} sure` : "calibrate the threshold",
  set_setting: ({ path, ...fields }) => describeSetting(path, true, fields.label),
  train_domain: ({ domain }) => `train ${describeName("domain", domain)}`,
  undo: () => "reverse an earlier change",
};

/** Return a phrase for the class or domain `name`, which is null after a purge has erased it. */
function describeName(kind, name) {
  return name ? `the ${kind} ${quoteName(name)}` : `an erased ${kind}`;
}

function describeRename(kind, oldName, newName) {
  const text = `rename ${describeName(kind, oldName)}`;
  return newName ? `${text} to ${quoteName(newName)}` : text;
}

function formatExampleLabels(labels, includesNegatives) {
  const allLabels = labels.filter(Boolean);
  if (includesNegatives) allLabels.push(NEGATIVE_LABEL);
  return allLabels.length ? formatLabels(allLabels) : "an erased class";
}

function describeSetting(path, isSet, label) {
  const [namespace, camera, key] = path;
  if (namespace === "camera" && key === "layout") return `change the regions or object finding of camera ${camera}`;
  if (namespace === "camera" && key === "empty")
    return `${isSet ? "set" : "clear"} the empty scene of camera ${camera}`;
  if (namespace === "kept" && isSet)
    return label ? `keep a doubtful label of ${quoteName(label)}` : "keep a doubtful label";
  return `${isSet ? "set" : "clear"} the setting ${quoteName(path.join("/"))}`;
}

function applyFormatter(formatters, code, fields) {
  return Object.hasOwn(formatters, code) ? formatters[code](fields) : undefined;
}

/**
 * Return the text to show for an error or a warning.
 * @param {{code: ?string, fields: object, text: string}} message
 * @returns {string} The page's text for `code`, or the server's `text` if the page has none.
 */
export function formatMessage({ code, fields, text }) {
  return applyFormatter(MESSAGE_FORMATTERS, code, fields) ?? text;
}

/** Return why a prediction with this `reason` and these `candidates` is unknown. */
export function formatReason({ reason, candidates }) {
  const labels = candidates.map(({ label }) => quoteName(label));
  if (Object.hasOwn(REASON_FORMATTERS, reason)) return REASON_FORMATTERS[reason](...labels);
  return labels.length ? `Closest to ${labels[0]}` : REASON_FORMATTERS.no_classes();
}

/** Return the text to show for a response body or a camera status, which has `error` beside `code` and `fields`. */
export function formatErrorField({ code, fields, error }) {
  return formatMessage({ code, fields, text: error });
}

/**
 * Return the text to show for a history entry.
 * @param {{code: string, fields: object, summary: string}} change
 * @returns {string} An imperative phrase in lower case, or the server's `summary` if `code` is not known.
 */
export function formatChange({ code, fields, summary }) {
  return applyFormatter(CHANGE_FORMATTERS, code, fields) ?? summary;
}
