// The system prompt, the sampling fields and the chosen model.

import { byId } from "./dom.js";
import * as storage from "./storage.js";

/** OpenAI's default of 1 makes a small model ramble, where its makers have chosen no other. */
const LOW_TEMPERATURE = 0.2;

const dialog = byId("settings");
const form = dialog.querySelector("form");

export let settings = storage.load("settings") ?? {};

export function changeSettings(changes) {
  settings = { ...settings, ...changes };
  storage.save("settings", settings);
}

/** The fields of a request to `model`. The server fills in those that are undefined. */
export function sampling(model) {
  const { temperature = ownTemperature(model), top_p, max_tokens, reasoning_effort } = settings;
  // The setting may have been made for a model with a longer context.
  return {
    temperature,
    top_p,
    max_tokens: max_tokens < model.max_model_len ? max_tokens : undefined,
    reasoning_effort,
  };
}

export function openSettings(model) {
  for (const field of form.querySelectorAll("[name]")) field.value = settings[field.name] ?? "";
  form.temperature.placeholder = ownTemperature(model) ?? model.default_sampling.temperature ?? 1;
  form.top_p.placeholder = model?.default_sampling.top_p ?? 1;
  dialog.showModal();
}

function ownTemperature(model) {
  return "temperature" in (model?.default_sampling ?? {}) ? undefined : LOW_TEMPERATURE;
}

form.addEventListener("input", ({ target: field }) => {
  const value = field.type === "number" ? field.valueAsNumber : field.value;
  changeSettings({ [field.name]: field.value === "" || !field.validity.valid ? undefined : value });
});

storage.onChange((name) => {
  if (name === "settings") settings = storage.load(name) ?? settings;
});
