// Calls the admin API. The admin token is kept only for this browser tab. It is sent in a header and not in
// a cookie, so another site cannot make the browser send it.

const TOKEN_STORAGE_NAME = "comporta.token";
const READ_TIMEOUT_MS = 10000;
// A browser may read a download only after it has asked where to save it.
const FILE_KEPT_MS = 600000;
const WRONG_TOKEN = "That is not the admin token.";
const PRINTABLE_ASCII = /^[!-~]+$/;

export const session = {
  // This holds the token's name and role, once the admin API has told them.
  bearer: null,
  get token() {
    return sessionStorage.getItem(TOKEN_STORAGE_NAME);
  },
  get mayChange() {
    return this.bearer?.role === "operator";
  },
  begin(token) {
    this.bearer = null;
    sessionStorage.setItem(TOKEN_STORAGE_NAME, token.trim());
  },
  end() {
    this.bearer = null;
    sessionStorage.removeItem(TOKEN_STORAGE_NAME);
  },
};

export class Unauthorized extends Error {}

// Any call can be the one that learns that the admin token no longer works, so this tells the whole console.
function unauthorized(message) {
  const error = new Unauthorized(message);
  dispatchEvent(new CustomEvent("unauthorized", { detail: error }));
  return error;
}

// Returns the answer, or throws an error whose message can be shown to the operator.
// A read times out, unless it is `patient`. A change never times out.
async function send(method, path, query = {}, body = undefined, { patient = false } = {}) {
  const isRead = method === "GET" || path.startsWith("preview/");
  const { token } = session;
  // A change may have been applied although its answer never came, so its message says so.
  const outage = (cause) => new Error(isRead ? cause : `${cause} The change may or may not have been made.`);
  // `fetch` would reject other characters in a header, and that would look like an outage.
  if (!PRINTABLE_ASCII.test(token)) throw unauthorized(WRONG_TOKEN);

  let response;
  try {
    response = await fetch(`api/${path}?${new URLSearchParams(query)}`, {
      method,
      headers: { authorization: `Bearer ${token}`, "content-type": "application/json" },
      body: JSON.stringify(body),
      signal: isRead && !patient ? AbortSignal.timeout(READ_TIMEOUT_MS) : null,
    });
  } catch (error) {
    const timedOut = error.name === "TimeoutError";
    throw outage(timedOut ? "Comporta is not answering." : "Comporta cannot be reached.");
  }
  if (response.ok) return response;

  // The error may come from a proxy in front of Comporta, so its body need not be JSON.
  const { detail, field, code } = await response.json().catch(() => ({}));
  if (response.status === 401) {
    const unknown = session.bearer ? "Comporta no longer accepts your admin token." : WRONG_TOKEN;
    const message = code === "token_revoked" ? detail : unknown;
    // The operator may have signed in with another token since this call began.
    throw token === session.token ? unauthorized(message) : new Error(message);
  }
  if (response.status === 503 && detail) throw outage(`The store is unavailable. ${detail}`);
  const message = detail ?? `The answer was ${response.status}.`;
  // A proxy's 502 or 504 does not say whether Comporta made the change.
  const error = response.status >= 500 ? outage(message) : new Error(message);
  throw Object.assign(error, { status: response.status, field, code });
}

// Takes the arguments of `send`, and returns the JSON of the answer.
export const call = async (...request) => JSON.parse(await (await send(...request)).text(), keepExact);

// A sum of many accounts can be too large for a Number to hold exactly. It then becomes a BigInt.
function keepExact(_, value, { source = "" } = {}) {
  return value > Number.MAX_SAFE_INTEGER && /^\d+$/.test(source) ? BigInt(source) : value;
}

export const get = (path, query, options) => call("GET", path, query, undefined, options);

// Saves an answer as a file. A plain link cannot do that, because it would not send the admin token.
// Nothing is saved unless the whole answer arrives. `onProgress` gets the number of bytes so far.
export async function download(path, query, fileName, onProgress) {
  const response = await send("GET", path, query, undefined, { patient: true });
  const reader = response.body.getReader();
  const chunks = [];
  let bytes = 0;
  try {
    for (let step = await reader.read(); !step.done; step = await reader.read()) {
      chunks.push(step.value);
      bytes += step.value.length;
      onProgress(bytes);
    }
  } catch {
    throw new Error("The download broke off, so no file was saved. Try again.");
  }
  const file = new Blob(chunks, { type: response.headers.get("content-type") });
  const link = Object.assign(document.createElement("a"), { download: fileName });
  link.href = URL.createObjectURL(file);
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), FILE_KEPT_MS);
}

// Returns a `refresh` function, which calls `read` and passes the result to `draw`.
// Answers can arrive out of order. If a later refresh has already drawn, the older answer is dropped.
export function refresher(read, draw) {
  let lastStarted = 0;
  let lastDrawn = 0;
  return async () => {
    lastStarted += 1;
    const turn = lastStarted;
    const answer = await read();
    if (turn < lastDrawn) return;
    lastDrawn = turn;
    draw(answer);
  };
}

// Refreshes after a change that succeeded, and ignores any error. An error here would make the change look
// failed, and could hide a secret that is shown only once. If there is an outage, the next refresh says so.
export async function refreshAfterChange(refresh) {
  await refresh().catch(() => {});
}
