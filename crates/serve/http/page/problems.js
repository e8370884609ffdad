// What went wrong, in words, with the cure.

import { el } from "./dom.js";

export const isTooLong = ({ code, status }) =>
  ["context_length_exceeded", "too_many_images"].includes(code) || status === 413;

/** The nodes that explain a `Problem`, or one that was saved with its turn. */
export function explain(problem) {
  const [title, ...detail] = words(problem);
  return [el("strong", title), el("p", ...detail)];
}

function words(problem) {
  const { code, status, message } = problem;
  if (code === "unreachable") return ["The server does not answer.", "Check that it is still running."];
  if (code === "cut") return ["The answer was cut off.", "The connection ended before the model did."];
  if (code === "origin_not_allowed") {
    return [
      "The server does not accept browsers at this address.",
      "Start it with ",
      el("code", `--allowed-origins ${location.origin}`),
      ", or open it by its own IP address or as localhost.",
    ];
  }
  if (isTooLong(problem)) return ["The conversation is too long for the model.", sentence(message)];
  if (status === 401) return ["The server needs its API key.", "Enter it, and then retry."];
  if (status === 429) return ["The server is busy.", "Its queue is full. Retry in a moment."];
  if (status >= 400 && status < 500) return [`The server refused the request (${status}).`, sentence(message)];
  return [status ? `The server failed (${status}).` : "The answer failed.", sentence(message)];
}

const sentence = (text) => text && `${text[0].toUpperCase()}${text.slice(1)}.`;
