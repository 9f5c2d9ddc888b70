// `fetch` with the retry rules of Comporta's Python client. No dependencies; Node 20+ or a browser.
// It waits when it is refused, but does not pace itself ahead of a refusal.

const IDEMPOTENT_METHODS = new Set(["GET", "HEAD", "OPTIONS", "PUT", "DELETE", "QUERY"]);
const IN_PROGRESS_CODES = new Set(["request_in_progress", "REQUEST_IN_PROGRESS", "requisicao_em_andamento"]);
// Only Node says why a fetch failed. In a browser, every failure counts as "may have run".
const NEVER_CONNECTED = new Set(["ECONNREFUSED", "ENOTFOUND", "EAI_AGAIN", "UND_ERR_CONNECT_TIMEOUT"]);
const LONGEST_BACKOFF = 30;

export class QuotaExhausted extends Error {
  constructor(code, resetAt) {
    super(`Refused with ${code ?? 429} until ${resetAt.toISOString()}, which is beyond maxWait.`);
    Object.assign(this, { name: "QuotaExhausted", code, resetAt });
  }
}

/** Returns a function that is called like `fetch`. Every duration is in seconds. */
export function retryingFetch({
  maxWait = 120,
  maxRetries = 5,
  firstRetryAfter = 0.5,
  timeoutAfter = 30,
  serverDeduplicates = false,
  onWait = () => {},
  sleep = sleepUnlessAborted,
} = {}) {
  const routesThatEcho = new Set();
  const backoff = (doublings) =>
    Math.min(firstRetryAfter * 2 ** doublings, LONGEST_BACKOFF) * (0.5 + Math.random() / 2);

  return async function (input, init) {
    const request = new Request(input, init);
    const { method, headers, signal } = request;
    // Read once, so that a stream or a multipart boundary is the same on every attempt.
    const body = request.body && (await request.arrayBuffer());
    const route = `${method} ${request.url.split("?")[0]}`;
    const takesIdempotencyKey = method === "POST" || method === "PATCH";
    const callerVouches = serverDeduplicates || headers.has("Idempotency-Key");
    if (takesIdempotencyKey && !headers.has("Idempotency-Key")) {
      headers.set("Idempotency-Key", crypto.randomUUID());
    }

    let failures = 0;
    let refusals = 0;
    let waitLeft = maxWait;
    for (;;) {
      const { response, error } = await attempt(request, body, timeoutAfter);
      const status = response?.status;
      const echoed = takesIdempotencyKey && response?.headers.has("Idempotency-Key");
      if (echoed) routesThatEcho.add(route);
      if (status < 400 || response?.headers.get("Idempotent-Replayed") === "true") return response;

      const code = response && (await errorCode(response));
      const retryAfter = response && readRetryAfter(response.headers);
      const inProgress = status === 409 && (IN_PROGRESS_CODES.has(code) || (echoed && retryAfter !== undefined));
      const didNotRun = status === 503 || NEVER_CONNECTED.has(error?.cause?.code);
      const safeToRunTwice =
        IDEMPOTENT_METHODS.has(method) || (takesIdempotencyKey && (callerVouches || routesThatEcho.has(route)));

      let resumeAfter;
      if (status === 429 || inProgress) {
        resumeAfter = chooseWait(status, retryAfter, backoff(refusals++));
      } else if ((error || status >= 500) && (didNotRun || safeToRunTwice) && failures < maxRetries) {
        resumeAfter = chooseWait(status, retryAfter, backoff(failures++));
      }
      if (resumeAfter === undefined || resumeAfter > waitLeft) {
        if (status === 429) throw new QuotaExhausted(code, new Date(Date.now() + resumeAfter * 1000));
        if (error) throw error;
        return response;
      }
      waitLeft -= resumeAfter;
      await response?.body?.cancel().catch(() => {}); // it may have broken off already
      onWait({ resumeAfter, status, code });
      await sleep(resumeAfter, signal);
    }
  };
}

async function attempt(request, body, timeoutAfter) {
  // The timeout ends with the headers, so that it does not cut off a long download.
  const timeout = new AbortController();
  const timer = setTimeout(() => timeout.abort(new DOMException("No answer", "TimeoutError")), timeoutAfter * 1000);
  try {
    return { response: await fetch(request, { body, signal: AbortSignal.any([request.signal, timeout.signal]) }) };
  } catch (error) {
    request.signal.throwIfAborted();
    return { error };
  } finally {
    clearTimeout(timer);
  }
}

function chooseWait(status, retryAfter, backoff) {
  if (retryAfter === undefined) return backoff;
  if (status === 503) return Math.max(retryAfter, backoff);
  return retryAfter || backoff / 10; // `Retry-After: 0` would be a busy loop
}

function readRetryAfter(headers) {
  const text = headers.get("Retry-After") ?? "";
  if (/^\d{1,10}(\.\d+)?$/.test(text)) return Number(text);
  // Date.parse accepts almost anything, and reads a date with no zone as local time.
  if (!/^[A-Z][a-z]+,? .*\d\d:\d\d:\d\d/.test(text)) return undefined;
  const resumeAt = Date.parse(text.endsWith("GMT") ? text : `${text} GMT`);
  return Number.isNaN(resumeAt) ? undefined : Math.max(0, (resumeAt - Date.now()) / 1000);
}

async function errorCode(response) {
  const document = await response.clone().json().catch(() => null);
  return document?.codigo ?? document?.code ?? document?.error?.code;
}

function sleepUnlessAborted(seconds, signal) {
  return new Promise((resolve, reject) => {
    signal.throwIfAborted();
    const timer = setTimeout(resolve, seconds * 1000);
    signal.addEventListener("abort", () => {
      clearTimeout(timer);
      reject(signal.reason);
    });
  });
}
