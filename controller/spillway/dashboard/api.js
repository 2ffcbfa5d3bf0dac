// Calls to the controller. The token stays in this tab, and travels only in a header.

const TOKEN = "spillway-token";

export const hasToken = () => sessionStorage.getItem(TOKEN) !== null;
export const keepToken = (token) => sessionStorage.setItem(TOKEN, token);
export const dropToken = () => sessionStorage.removeItem(TOKEN);

/** Calls the API. An error has a `status` if the controller refused, and none if it did not answer. */
export async function call(method, route, { query = {}, body } = {}) {
  const fields = new URLSearchParams(Object.entries(query).filter(([, value]) => value !== ""));
  let response, answer;
  try {
    response = await fetch(`api/v1/${route}?${fields}`, {
      method,
      headers: {
        Authorization: `Bearer ${sessionStorage.getItem(TOKEN)}`,
        "Content-Type": "application/json",
      },
      body: body && JSON.stringify(body),
      cache: "no-store",
      // A hold of thousands of shunts takes a while to end them.
      signal: AbortSignal.timeout(method === "GET" ? 8000 : 120_000),
    });
    answer = await response.json();
  } catch {
    const doubt = method === "GET" ? "" : " The change may have been made all the same.";
    throw new Error(`The controller does not answer.${doubt}`);
  }
  if (!response.ok) throw Object.assign(new Error(answer.reason), { status: response.status });
  return answer;
}

export const get = (route, query) => call("GET", route, { query });
