// Starts the page, and keeps it in touch with the server.

import { apiKey, get, Problem } from "./api.js";
import { startChat } from "./chat.js";
import { byId, update } from "./dom.js";
import { showLedger } from "./ledger.js";
import { showLoad } from "./load.js";
import { currentModel, showModels } from "./models.js";
import { explain } from "./problems.js";
import { openSettings } from "./settings.js";

const POLL_MS = 1000;
/** Each refusal is a line in the server's log. */
const RETRY_MS = 5000;

const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
const next = (target, type) => new Promise((resolve) => target.addEventListener(type, resolve, { once: true }));

async function watch() {
  for (;;) {
    try {
      while (document.hidden) await next(document, "visibilitychange");
      // After any break, the server may be another, with other models.
      showModels((await get("v1/models")).data);
      while (!document.hidden) {
        const ledger = await get("memory");
        showConnection();
        showLedger(ledger);
        showLoad(ledger);
        await sleep(POLL_MS);
      }
    } catch (problem) {
      if (!(problem instanceof Problem)) throw problem;
      showConnection(problem);
      await (problem.status === 401 ? askForKey() : sleep(RETRY_MS));
    }
  }
}

function showConnection(problem) {
  byId("ledger").classList.toggle("stale", Boolean(problem));
  byId("connection").hidden = !problem || problem.status === 401;
  update(byId("connection"), problem ? explain(problem) : []);
}

async function askForKey() {
  const [form, field] = [byId("key-form"), byId("key")];
  byId("key-hint").textContent = apiKey.get()
    ? "That key was refused. Give one of those in the server's --api-key."
    : "It is kept until you close this tab.";
  form.hidden = false;
  field.focus();
  (await next(form, "submit")).preventDefault();
  apiKey.set(field.value.trim());
  form.reset();
  form.hidden = true;
  byId("question").focus();
}

/** On a narrow screen, it takes the chat's place. */
function toggleLedger(isShown) {
  byId("toggle-ledger").ariaExpanded = String(document.body.classList.toggle("shows-ledger", isShown));
}

byId("open-settings").addEventListener("click", () => openSettings(currentModel()));
byId("toggle-ledger").addEventListener("click", () => toggleLedger());
for (const id of ["new-chat", "open-chats"]) byId(id).addEventListener("click", () => toggleLedger(false));
startChat();
watch();
