// Calls to the server. Each failure is a `Problem`.

import { tabValue } from "./storage.js";

const PATIENCE_MS = 15_000;

export const apiKey = tabValue("key");

/** `code` is the API's, or "unreachable" or "cut". `status` is that of the reply, if it was a refusal. */
export class Problem extends Error {
  constructor({ message, code, status }) {
    super(message);
    Object.assign(this, { code, status });
  }
}

export async function get(route) {
  const response = await call(route, { signal: AbortSignal.timeout(PATIENCE_MS) });
  return response.json().catch(() => Promise.reject(new Problem({ code: "unreachable" })));
}

/** Yields the chunks of a streamed chat completion. */
export async function* complete(request, signal) {
  const body = { ...request, stream: true, stream_options: { include_usage: true, continuous_usage_stats: true } };
  const response = await call("v1/chat/completions", { method: "POST", body: JSON.stringify(body), signal });
  for await (const line of lines(response.body)) {
    if (!line.startsWith("data: ")) continue;
    if (line === "data: [DONE]") return;
    const chunk = JSON.parse(line.slice("data: ".length));
    if (chunk.error) throw new Problem(chunk.error);
    yield chunk;
  }
  throw new Problem({ code: "cut" });
}

async function call(route, options) {
  const headers = options.body ? { "content-type": "application/json" } : {};
  // `Authorization` is left to a proxy's own login. A header is made of bytes, and a key may be any text.
  if (apiKey.get()) headers["x-api-key"] = String.fromCharCode(...new TextEncoder().encode(apiKey.get()));
  const response = await fetch(route, { ...options, headers, cache: "no-store" }).catch(() => {
    throw new Problem({ code: "unreachable" });
  });
  if (response.ok) return response;
  // A proxy's refusal is not JSON.
  const refusal = await response.json().catch(() => null);
  throw new Problem({ ...refusal?.error, status: response.status });
}

/** Ends quietly if the connection does, since only the lack of `[DONE]` tells every kind of cut. */
async function* lines(stream) {
  const reader = stream.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const whole = (rest + value).split(/\r?\n/);
    rest = whole.pop();
    yield* whole;
  }
}
