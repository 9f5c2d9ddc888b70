// The admin API. The token stays in this tab, and goes out in a header that no other site can set.

const TOKEN = "comporta.token";

export const session = {
  get token() { return sessionStorage.getItem(TOKEN); },
  begin(token) { sessionStorage.setItem(TOKEN, token.trim()); },
  end() { sessionStorage.removeItem(TOKEN); },
};

export class Unauthorized extends Error {}

export async function call(method, path, query = {}, body = undefined) {
  if (!/^[!-~]+$/.test(session.token)) throw new Unauthorized("That is not the admin token.");
  const response = await fetch(`api/${path}?${new URLSearchParams(query)}`, {
    method,
    headers: { authorization: `Bearer ${session.token}`, "content-type": "application/json" },
    body: JSON.stringify(body),
  }).catch(() => { throw new Error("Comporta cannot be reached."); });
  if (response.status === 401) throw new Unauthorized("That is not the admin token.");
  if (response.ok) return response.json();
  const problem = await response.json().catch(() => ({}));  // a proxy's error may be anything
  throw new Error(problem.detail ?? `The answer was ${response.status}.`);
}

export const get = (path, query) => call("GET", path, query);
