// One question and its answer, on the screen.

import { button, copyButton, el, update } from "./dom.js";
import { counted, rate } from "./format.js";
import { thumbnail } from "./images.js";
import { markdown } from "./markdown.js";
import { explain, isTooLong } from "./problems.js";

const ENDINGS = {
  length: "It reached the limit on an answer's tokens.",
  context: "The model's context is full.",
  stopped: "Stopped.",
};

/** Returns the turn's node, and `draw`, which brings that up to date. */
export function turnView(turn) {
  const [summary, thoughts, answer] = [el("summary"), el("div.prose"), el("div.answer.prose")];
  const [reasoning, outcome, footer] = [el("details.reasoning", summary, thoughts), el("div"), el("footer")];
  const images = turn.images?.length > 0 && el("div.images", turn.images.map(thumbnail));
  const question = turn.question.trim() !== "" && el("p.question", turn.question);
  const node = el("article.turn", images, question, reasoning, answer, outcome, footer);

  // Reasoning is often many times as long as the answer, and mostly stays folded.
  const drawThoughts = () => reasoning.open && update(thoughts, markdown(turn.reasoning));
  reasoning.addEventListener("toggle", drawThoughts);

  /** Only the last turn has `actions`: `retry`, `edit`, and `shorten` if earlier turns can be left out. */
  function draw({ isLive = false, actions = {} } = {}) {
    node.ariaBusy = String(isLive);
    reasoning.hidden = turn.reasoning.trim() === "";
    summary.textContent = isLive && !turn.answer ? "Thinking…" : "Reasoning";
    drawThoughts();
    update(answer, markdown(turn.answer));
    outcome.replaceChildren(isLive ? "" : ending(turn, actions));
    footer.replaceChildren(isLive ? el("span") : controls(turn, actions), el("span.figures", figures(turn)));
  }
  return { node, draw };
}

function ending(turn, { shorten }) {
  const isFull = turn.end === "context" || (turn.problem && isTooLong(turn.problem));
  const cure = isFull && shorten && button("Leave out the oldest messages and retry", shorten);
  if (turn.problem) return el("div.problem", explain(turn.problem), cure);
  const words = turn.end ? ENDINGS[turn.end] : "This answer is unfinished.";
  return words ? el("p.ending", words, cure) : "";
}

function controls(turn, { retry, edit }) {
  const copy = turn.answer !== "" && copyButton(turn.answer);
  return el("span.controls", copy, retry && button("Retry", retry), edit && button("Edit", edit));
}

function figures({ model, tokens, tokensPerSecond, firstTokenSeconds }) {
  if (!tokens) return [];
  const parts = [
    model?.split("/").findLast(Boolean),
    counted(tokens, "token"),
    tokensPerSecond && `${rate(tokensPerSecond)} tokens/s`,
    `first in ${firstTokenSeconds?.toFixed(2)} s`,
  ];
  return parts.filter(Boolean).map((part) => el("span", part));
}
