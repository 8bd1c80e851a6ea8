/** @file The HTTP client. All paths are relative, so the page also works below a reverse proxy's prefix. */

import { formatCount, formatMegabytes } from "./formatting.js";
import { formatErrorField } from "./messages.js";
import { showProgress } from "./notifications.js";
import { state, subscribeToState } from "./state.js";

const MAX_ATTEMPTS = 4;
const RETRY_DELAY_MS = 1000;
const PROBE_TIMEOUT_MS = 4000;
const PROGRESS_INTERVAL_MS = 700;
const MAX_BATCH_BYTES = 8 * 2 ** 20;
const MULTIPART_OVERHEAD_BYTES = 2048; // An upper bound for the headers of one file.
const UNREACHABLE_TEXT = "The server cannot be reached.";

/** A request with a known outcome: it was rejected. After any other error, the server may have applied it. */
export class RequestError extends Error {
  /**
   * @param {string} message The text to show.
   * @param {number} [status] The HTTP status, or 0 if the page rejected the request before sending it.
   * @param {{code?: string, fields?: object}} [body] The server's error body.
   */
  constructor(message, status = 0, { code, fields } = {}) {
    super(message);
    Object.assign(this, { status, code, fields });
  }
}

// This aborts the pending reads when the heartbeat stops, because they might otherwise never settle.
let connectionController = new AbortController();

/** Return a promise that resolves after `milliseconds`. */
export function waitMilliseconds(milliseconds) {
  return new Promise((resolve) => setTimeout(resolve, milliseconds));
}

/** Return the URL of the stored image of the example that has `hash`. */
export function getExampleImageUrl(hash) {
  return `v1/examples/${hash}/picture`;
}

function buildUrl(path, query) {
  const parameters = new URLSearchParams();
  for (const [name, values] of Object.entries(query)) {
    for (const value of [values].flat()) {
      if (value !== undefined) parameters.append(name, value);
    }
  }
  return `${path}?${parameters}`;
}

function readBody(response) {
  if (response.status === 204) return null;
  const isJson = response.headers.get("content-type")?.includes("json");
  return isJson ? response.json() : response.blob();
}

async function sendRequest(path, query, options, remainingAttempts = MAX_ATTEMPTS) {
  let response;
  let body;
  try {
    response = await fetch(buildUrl(path, query), options);
    body = await readBody(response);
  } catch (cause) {
    throw new Error(UNREACHABLE_TEXT, { cause });
  }
  if (response.ok) return body;
  if (response.status === 401) location.reload(); // The server then responds with the sign-in form.
  if (response.headers.has("retry-after") && remainingAttempts > 1) {
    await waitMilliseconds(RETRY_DELAY_MS);
    return sendRequest(path, query, options, remainingAttempts - 1);
  }
  // A body without `error` comes from a proxy, which cannot know whether the server applied the request.
  if (!body.error) throw new Error(UNREACHABLE_TEXT);
  throw new RequestError(formatErrorField(body), response.status, body);
}

/**
 * Send a GET request.
 * @param {string} path
 * @param {object} [query] An array value repeats its parameter, and an undefined value omits it.
 * @returns {Promise<*>} The parsed JSON, or a Blob for any other content type.
 * @throws {RequestError} The server rejected the request.
 */
export function fetchResource(path, query = {}) {
  return sendRequest(path, query, { signal: connectionController.signal });
}

/** POST the image in `body` to a `path` that changes nothing on the server, and return the response body. */
export function postImage(path, body) {
  return sendRequest(path, {}, { method: "POST", body, signal: connectionController.signal });
}

/** GET `path` with a short timeout, even while the event stream is disconnected, and return the response body. */
export function probeServer(path) {
  return sendRequest(path, {}, { signal: AbortSignal.timeout(PROBE_TIMEOUT_MS) });
}

/**
 * Send a request that changes the server's state, at most once.
 *
 * If the response is lost or the heartbeat stops, the outcome is looked up by the request's idempotency key.
 * @param {string} method
 * @param {string} path
 * @param {object} [query]
 * @param {BodyInit} [body]
 * @returns {Promise<?object>} The response body. It is null if the route has none, or if the server stopped between
 *   committing the change and storing the response.
 * @throws {RequestError} The change was rejected.
 * @throws {Error} It is not known whether the change was applied.
 */
export async function sendChange(method, path, query = {}, body = undefined) {
  if (state.connectionStatus === "disconnected") {
    throw new RequestError("There is no connection to the server. Try again when it is back.");
  }
  const idempotencyKey = crypto.getRandomValues(new Uint32Array(4)).join("-");
  const completion = new AbortController();
  let recovery;

  function recoverResponse() {
    if (!completion.signal.aborted) recovery ??= pollForResponse(idempotencyKey, completion.signal);
    return recovery;
  }

  const disconnection = new Promise((resolve) => {
    connectionController.signal.addEventListener("abort", resolve, { signal: completion.signal });
  });
  const headers = { "Idempotency-Key": idempotencyKey };
  const response = sendRequest(path, query, { method, body, headers }).catch((error) => {
    if (error instanceof RequestError) throw error;
    return recoverResponse();
  });
  try {
    return await Promise.race([response, disconnection.then(recoverResponse)]);
  } finally {
    completion.abort();
  }
}

/** Call `sendChange` with `method`, `path`, `query` and `body`, and return the response body. Throw if it is lost. */
export async function sendChangeForResult(method, path, query = {}, body = undefined) {
  const result = await sendChange(method, path, query, body);
  if (result === null) throw new Error("The change was applied, but its result was lost. See History.");
  return result;
}

async function pollForResponse(idempotencyKey, signal) {
  signal.onabort = showProgress("The server has not responded. Checking whether the change was applied…");
  while (!signal.aborted) {
    try {
      const { done, reply } = await probeServer(`v1/replies/${idempotencyKey}`);
      if (done) return reply;
    } catch (error) {
      if (error.status === 404) {
        throw new Error("The response was lost, so it is not known whether the change was applied. See History.");
      }
    }
    await waitMilliseconds(RETRY_DELAY_MS);
  }
}

/** Return whether `file` fits in one request body. */
export function isWithinBodyLimit(file) {
  return file.size + MULTIPART_OVERHEAD_BYTES <= state.session.max_body;
}

/** Return one error text for each of `files` that exceeds the server's body limit. */
export function describeOversizedFiles(files) {
  const limit = formatMegabytes(state.session.max_body);
  const oversizedFiles = files.filter((file) => !isWithinBodyLimit(file));
  return oversizedFiles.map((file) => `${file.name} is over this server's limit of ${limit}.`);
}

function splitIntoBatches(files) {
  const batches = [];
  let remainingBytes = 0;
  for (const file of files) {
    const byteCount = file.size + MULTIPART_OVERHEAD_BYTES;
    if (byteCount > remainingBytes || batches.at(-1).length === state.session.max_pictures) {
      batches.push([]);
      remainingBytes = Math.min(MAX_BATCH_BYTES, state.session.max_body);
    }
    batches.at(-1).push(file);
    remainingBytes -= byteCount;
  }
  return batches;
}

async function createUpload(files, progressText, getLabel) {
  let uploadPath;
  try {
    const { id } = await sendChangeForResult("POST", "v1/uploads");
    uploadPath = `v1/uploads/${id}`;
    const batchPath = `${uploadPath}/${getLabel ? "labelled" : "pictures"}`;
    let sentCount = 0;
    for (const batch of splitIntoBatches(files)) {
      showProgress(progressText, `Sent ${sentCount} of ${formatCount(files.length, "image")}.`);
      const form = new FormData();
      for (const file of batch) {
        form.append("picture", file);
        if (getLabel) form.append("label", getLabel(file));
      }
      await sendChange("POST", batchPath, {}, form);
      sentCount += batch.length;
    }
    return uploadPath;
  } catch (error) {
    // If this request fails too, the upload expires on the server.
    if (uploadPath) fetch(uploadPath, { method: "DELETE" }).catch(() => {});
    throw error instanceof RequestError ? error : new RequestError("The images could not be uploaded. Try again.");
  }
}

async function pollUploadProgress(uploadPath, fileCount, progressText, signal) {
  showProgress(progressText);
  while (!signal.aborted) {
    const progress = await fetchResource(uploadPath).catch(() => null);
    if (progress && !signal.aborted) {
      showProgress(progressText, `Processed ${progress.read} of ${formatCount(fileCount, "image")}.`);
    }
    await waitMilliseconds(PROGRESS_INTERVAL_MS);
  }
}

/**
 * Upload any number of files in batches, then apply them all as one change.
 * @param {File[]} files Files that each satisfy `isWithinBodyLimit`.
 * @param {object} options
 * @param {"examples" | "calibration"} options.operation The route that consumes the upload.
 * @param {object} options.query The query parameters of that route.
 * @param {string} options.progressText The headline of the progress notification.
 * @param {(file: File) => string} [options.getLabel] Returns a file's label. A calibration requires it.
 * @returns {Promise<object>} The result of the operation.
 */
export async function uploadFiles(files, { operation, query, progressText, getLabel }) {
  const uploadPath = await createUpload(files, progressText, getLabel);
  const completion = new AbortController();
  const result = sendChangeForResult("POST", `${uploadPath}/${operation}`, query).finally(() => completion.abort());
  pollUploadProgress(uploadPath, files.length, progressText, completion.signal);
  return result;
}

/** Abort the pending reads whenever the event stream disconnects. */
export function initializeApi() {
  subscribeToState(["connectionStatus"], () => {
    if (state.connectionStatus !== "disconnected") return;
    connectionController.abort();
    connectionController = new AbortController();
  });
}
