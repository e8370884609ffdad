// The choice of model, and what the page says of it before a conversation starts.

import { apiKey } from "./api.js";
import { byId, update } from "./dom.js";
import { count } from "./format.js";
import { codeBlock } from "./markdown.js";
import { changeSettings, settings } from "./settings.js";

const CHAT = "/v1/chat/completions";
const QUESTION = "Why does a ship float?";
/** By the first of a model's routes. */
const EXAMPLES = {
  [CHAT]: { does: "chats", body: { messages: [{ role: "user", content: QUESTION }] } },
  "/v1/completions": { does: "continues a text", body: { prompt: "A ship floats because" } },
  "/v1/embeddings": { does: "gives embeddings", body: { input: [QUESTION] } },
  "/v1/rerank": { does: "ranks documents", body: { query: QUESTION, documents: ["It displaces water.", "It rains."] } },
  "/classify": { does: "classifies texts", body: { input: ["What a fine ship!"] } },
};

const select = byId("model");
let cards = [];

export const currentModel = () => cards.find(({ id }) => id === select.value);

export const canChat = (model) => model?.routes.includes(CHAT) ?? false;

/** Takes the cards of `/v1/models`. */
export function showModels(served) {
  const named = (name) => served.find(({ id }) => id === name);
  const chosen = named(select.value) ?? named(settings.model) ?? served.find(canChat) ?? served[0];
  const option = ({ id, parent }) => new Option(parent ? `${id} (adapter of ${parent})` : id, id);
  cards = served;
  update(select, cards.map(option));
  Object.assign(select, { value: chosen.id, hidden: false, disabled: cards.length === 1 });
  introduce(chosen);
}

function introduce(model) {
  const route = model.routes[0];
  const { does, body } = EXAMPLES[route];
  const context = `${count(model.max_model_len)} tokens`;
  byId("welcome-name").textContent = model.id.split("/").findLast(Boolean);
  byId("welcome-text").textContent = canChat(model)
    ? `It reads up to ${context}. Your chats are kept in this browser.`
    : `This model ${does}, and does not chat. It reads up to ${context}, at ${model.routes.join(", ")}.`;
  update(byId("usage-code"), [codeBlock(curl(route, { model: model.id, ...body }), "sh")]);
  byId("usage").open = !canChat(model);
  byId("welcome").hidden = false;
  for (const id of ["suggestions", "turns", "composer"]) byId(id).hidden = !canChat(model);
  byId("attach").hidden = !model.max_images;
  byId("send").disabled = !canChat(model);
}

function curl(route, body) {
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const lines = [
    `curl ${quoted(new URL(`.${route}`, location).href)}`,
    "-H 'Content-Type: application/json'",
    apiKey.get() && '-H "Authorization: Bearer $VLLM_API_KEY"',
    `-d ${quoted(JSON.stringify(body))}`,
  ];
  return lines.filter(Boolean).join(" \\\n  ");
}

select.addEventListener("change", () => {
  changeSettings({ model: select.value });
  introduce(currentModel());
});
