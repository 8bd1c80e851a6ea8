/** @file Formatting of names, numbers and times, and name search. */

const FULL_FRAME_REGION = "frame"; // The server's name for the only region of a camera that defines none.
const RESERVED_NAMES = ["none of these", "unknown"];
const MAX_SHORT_NAME_LENGTH = 26; // This many characters fit in half of a phone's width.

/** Return whether `name` needs the full width of a phone screen. */
export function isLongName(name) {
  return name.length > MAX_SHORT_NAME_LENGTH;
}

/** Return `name` in typographic quotation marks. */
export function quoteName(name) {
  return `“${name}”`;
}

/** Return `label` in quotation marks, with `NEGATIVE_LABEL` written as “none of these”. */
export function quoteLabel(label) {
  return quoteName(formatLabel(label, "none of these"));
}

/** Return whether `name` reads like one of the page's own terms for no class. */
export function isReservedName(name) {
  return RESERVED_NAMES.includes(normalizeForSearch(name));
}

/** Return `label` as a title, with `nullText` for null. A class that has a reserved name is marked as a class. */
export function formatLabel(label, nullText = "None of these") {
  if (label === null) return nullText;
  return isReservedName(label) ? `${label} (class)` : label;
}

/** Return the first `limit` of `labels`, quoted and separated by commas, and the number of the others. */
export function formatLabels(labels, limit = 3) {
  const text = labels.slice(0, limit).map(quoteLabel).join(", ");
  return labels.length > limit ? `${text} and ${formatNumber(labels.length - limit)} more` : text;
}

/** Return `number` with thousands separators. */
export function formatNumber(number) {
  return number.toLocaleString("en");
}

/** Return `count` and the singular or plural of `noun`, such as "1 class" or "1,200 images". */
export function formatCount(count, noun) {
  const plural = noun.endsWith("s") ? `${noun}es` : `${noun}s`;
  return `${formatNumber(count)} ${count === 1 ? noun : plural}`;
}

/** Return `fraction`, from 0 to 1, as a whole percentage. */
export function formatPercent(fraction) {
  return `${Math.round(100 * fraction)}%`;
}

/** Return `confidence` as text such as "87% sure". It is capped at 99%, so that rounding never claims certainty. */
export function formatConfidence(confidence) {
  return `${formatPercent(Math.min(confidence, 0.99))} sure`;
}

/** Return `byteCount` in whole mebibytes, the unit of the server's limits. */
export function formatMegabytes(byteCount) {
  return `${formatNumber(Math.floor(byteCount / 2 ** 20))} MB`;
}

/** Return the local time of day of `unixSeconds`. */
export function formatTime(unixSeconds) {
  return new Date(unixSeconds * 1000).toLocaleTimeString();
}

/** Return the local date and time of `time`, which is in Unix milliseconds or in ISO 8601. */
export function formatDateTime(time) {
  return new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
}

/** Return a phrase for `regionName` of `cameraName`, such as "region left of camera shelf". */
export function formatCameraRegion(cameraName, regionName) {
  const camera = `camera ${cameraName}`;
  return regionName === FULL_FRAME_REGION ? camera : `region ${regionName} of ${camera}`;
}

/** Return the truthy `parts`, separated by middle dots. */
export function joinDetails(parts) {
  return parts.filter(Boolean).join(" · ");
}

/** Return `text` with its first letter in upper case. */
export function capitalizeText(text) {
  return text.charAt(0).toUpperCase() + text.slice(1);
}

/** Return `text` in lower case, without accents, and with each run of punctuation replaced by one space. */
export function normalizeForSearch(text) {
  return text
    .normalize("NFKD")
    .toLowerCase()
    .replace(/[\u0300-\u036f]/g, "")
    .replace(/[\p{P}\s]+/gu, " ")
    .trim();
}

/**
 * Create a search predicate. For example, the query "sour creme" matches "Arla-Crème-Sour".
 * @param {string} query
 * @returns {(name: string) => boolean} Whether a name contains every word of `query`, in any order.
 */
export function createNameMatcher(query) {
  const words = normalizeForSearch(query).split(" ");
  return (name) => {
    const normalizedName = normalizeForSearch(name);
    return words.every((word) => normalizedName.includes(word));
  };
}
