// ask fetches JSON from the host. What it throws has a message for people, and the status if there was an answer.
export async function ask(path) {
  let response, text;
  try {
    // A page that was opened with a password in its address may not fetch relative to it.
    response = await fetch(new URL(path, location.origin + location.pathname), {
      headers: { "X-Requested-With": "console" }, signal: AbortSignal.timeout(10000),
    });
    if (response.ok) return await response.json();
    text = await response.text();
  } catch {
    throw new Error("this host is not answering");
  }
  throw Object.assign(new Error(describe(response.status, text)), { status: response.status });
}

function describe(status, text) {
  if (status === 401) return "the token is no longer accepted: reload the page to give another";
  try {
    text = JSON.parse(text).message ?? text;
  } catch {
    // It is plain text already.
  }
  return `${status === 503 ? "this host cannot answer now" : "this host has refused"}: ${String(text).trim().slice(0, 200)}`;
}
