// Requests to the server, and the one place where errors are shown.

const $ = (selector, root = document) => root.querySelector(selector);
const element = (tag, properties) => Object.assign(document.createElement(tag), properties);

class KeyError extends Error {}
class LoadingError extends Error {}
class UnreachableError extends Error {}

async function call(path, options = {}) {
  const key = $("#key").value.trim();
  if (/[^ -~]/.test(key)) throw new KeyError("The API key has a character that is not printable ASCII.");
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new UnreachableError("The server can't be reached.");
  });
  if (response.ok) return response;
  if (response.status === 401) throw new KeyError(key ? "The server refused this API key." : "This server needs an API key.");
  const body = await response.json().catch(() => null);
  if (body?.error?.code === "loading") {
    throw new LoadingError("The model is still loading. This page will notice when it is ready.");
  }
  throw new Error(body?.error?.message ?? `The server answered with status ${response.status}.`);
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  while (true) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection closed before the answer ended.");
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

// The page has one place for errors, so a new one always replaces the old.
function showError(error) {
  const message = error?.message ?? "";
  if ($("#error").textContent !== message) $("#error").textContent = message; // or a screen reader would repeat it
  const aboutAccess = [KeyError, LoadingError, UnreachableError].some((kind) => error instanceof kind);
  $("#error").toggleAttribute("data-access", aboutAccess);
}
