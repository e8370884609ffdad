// The open conversation: asking, streaming, stopping and retrying.

import { complete } from "./api.js";
import { attached, setAttached, startAttachments } from "./attachments.js";
import { loadChat, newChat, newId, onChatChange, openChats, saveChat, savedChats } from "./chats.js";
import { byId } from "./dom.js";
import { imagePart, releaseOrphans } from "./images.js";
import { canChat, currentModel } from "./models.js";
import { sampling, settings } from "./settings.js";
import { tabValue } from "./storage.js";
import { turnView } from "./turn.js";

/** A reader this close to the end is following the answer. */
const FOLLOWING_PX = 48;
/** The browser often shares its cores with the model, so a stream is drawn this seldom, and a long one still less. */
const DRAW_MS = 50;
const DRAW_SHARE = 0.1;
/** Chunks closer together than this may only have been held up on their way, and tell nothing of the speed. */
const BURST_MS = 100;

const [input, scroller] = [byId("question"), byId("scroller")];
const [draft, openId] = [tabValue("draft"), tabValue("chat")];
let chat;
let views = [];
/** While an answer streams: its `controller`, and `ended`, a promise. */
let live;

export function startChat() {
  show((openId.get() ? loadChat(openId.get()) : savedChats()[0]) ?? newChat());
  setDraft(draft.get());
  startAttachments();
  releaseOrphans(attached());

  byId("composer").addEventListener("submit", (event) => {
    event.preventDefault();
    if (!ask(input.value, attached())) return;
    setDraft("");
    setAttached([]);
  });
  input.addEventListener("input", () => draft.set(input.value));
  input.addEventListener("keydown", (event) => {
    // On a touch screen, Enter is the only way to start a line.
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || isTouch()) return;
    event.preventDefault();
    input.form.requestSubmit();
  });
  addEventListener("keydown", ({ key }) => key === "Escape" && !document.querySelector("dialog[open]") && stop());
  byId("stop").addEventListener("click", stop);
  byId("suggestions").addEventListener("click", ({ target }) => target.matches("button") && ask(target.textContent));
  byId("new-chat").addEventListener("click", () => open(newChat()));
  byId("open-chats").addEventListener("click", () => {
    openChats({ currentId: chat.id, open, release: (id) => id === chat.id && open(newChat()) });
  });

  // This also comes before a reload, and is the last that a phone's browser is sure to say.
  document.addEventListener("visibilitychange", () => live && saveChat(chat));
  onChatChange((id) => {
    if (id !== chat.id) return;
    if (!live) return show(loadChat(id) ?? newChat());
    // Two tabs have gone on from one chat, and neither may overwrite the other.
    chat.id = newId();
    openId.set(chat.id);
    saveChat(chat);
  });
}

async function open(next) {
  if (next.id === chat.id) return;
  await stop();
  show(next);
}

function show(next) {
  chat = next;
  openId.set(chat.id);
  views = chat.turns.map(turnView);
  byId("turns").replaceChildren(...views.map(({ node }) => node));
  views.forEach(({ node, draw }, index) => {
    node.classList.toggle("left-out", index < chat.start);
    draw(index === views.length - 1 ? { actions: lastActions() } : {});
  });
  scroller.scrollTop = scroller.scrollHeight;
  if (!isTouch()) input.focus();
}

function lastActions() {
  const { question, images = [] } = chat.turns.at(-1);
  const earlier = chat.turns.length - 1 - chat.start;
  const again = (start) => () => {
    if (!canAsk()) return;
    chat.start = start;
    ask(question, images, chat.turns.pop());
  };
  const edit = () => {
    chat.turns.pop();
    setDraft([question, input.value].filter(Boolean).join("\n\n"));
    setAttached([...images, ...attached()]);
    saveChat(chat);
    show(chat);
  };
  return { retry: again(chat.start), edit, shorten: earlier > 0 && again(chat.start + Math.ceil(earlier / 2)) };
}

const canAsk = () => !live && canChat(currentModel());

/** Returns whether the question was taken. A retry that gets no text leaves the `earlier` answer in place. */
function ask(question, images = [], earlier = undefined) {
  if (!canAsk() || (question.trim() === "" && images.length === 0)) return false;
  const turn = { question, images, answer: "", reasoning: "", model: currentModel().id };
  chat.start = Math.min(chat.start, chat.turns.length);
  chat.turns.push(turn);
  saveChat(chat);
  show(chat);
  const controller = new AbortController();
  live = { controller, ended: answer(turn, views.at(-1), controller.signal, earlier) };
  return true;
}

function stop() {
  live?.controller.abort();
  return live?.ended;
}

async function answer(turn, view, signal, earlier) {
  let timer;
  let pause;
  const drawLive = () => {
    const began = performance.now();
    following(() => view.draw({ isLive: true }));
    timer = undefined;
    pause = Math.max(DRAW_MS, (performance.now() - began) / DRAW_SHARE);
  };
  showBusy(true);
  drawLive();
  try {
    await stream(turn, signal, () => {
      timer ??= setTimeout(drawLive, pause);
    });
  } catch ({ code, status, message }) {
    Object.assign(turn, signal.aborted ? { end: "stopped" } : { end: "failed", problem: { code, status, message } });
  }
  if (!turn.answer && earlier?.answer && earlier.end !== "failed") {
    Object.assign(turn, earlier, { problem: turn.problem });
  }
  clearTimeout(timer);
  live = undefined;
  saveChat(chat);
  showBusy(false);
  following(() => view.draw({ actions: lastActions() }));
  byId("announcer").textContent = view.node.querySelector(turn.problem ? ".problem" : ".answer").textContent;
}

/** Fills `turn` as its chunks arrive. */
async function stream(turn, signal, onChunk) {
  const model = currentModel();
  const request = { model: model.id, messages: await messages(), ...sampling(model) };
  const sent = performance.now();
  let first;
  for await (const { choices, usage } of complete(request, signal)) {
    const [now, [choice]] = [performance.now(), choices];
    if (!choice) continue;
    turn.answer += choice.delta.content ?? "";
    turn.reasoning += choice.delta.reasoning ?? "";
    const isFull = choice.finish_reason === "length" && usage.total_tokens >= model.max_model_len;
    turn.end = isFull ? "context" : choice.finish_reason;

    // The speed is that of decoding, so it leaves out the wait for the first chunk.
    turn.tokens = usage.completion_tokens;
    first ??= { at: now, tokens: turn.tokens };
    turn.firstTokenSeconds = (first.at - sent) / 1000;
    const since = now - first.at > BURST_MS ? first : { at: sent, tokens: 0 };
    turn.tokensPerSecond = ((turn.tokens - since.tokens) * 1000) / (now - since.at);
    onChunk();
  }
}

/** Many templates insist that roles alternate, so a question that got no answer is joined to the next. */
async function messages() {
  const list = settings.system?.trim() ? [{ role: "system", content: settings.system }] : [];
  for (const { question, images = [], answer, problem } of chat.turns.slice(chat.start)) {
    // Images that the server has refused would have every later question refused.
    const shown = !answer && [400, 413].includes(problem?.status) ? [] : images;
    if (list.at(-1)?.role === "user") list.at(-1).content += `\n\n${question}`;
    else list.push({ role: "user", content: question, images: [] });
    list.at(-1).images.push(...shown);
    if (answer) list.push({ role: "assistant", content: answer });
  }
  return Promise.all(list.map(withImages));
}

async function withImages({ role, content, images = [] }) {
  if (images.length === 0) return { role, content };
  return { role, content: [...(await Promise.all(images.map(imagePart))), { type: "text", text: content }] };
}

function showBusy(isBusy) {
  if (document.activeElement === byId("stop") && !isTouch()) input.focus();
  byId("send").hidden = isBusy;
  byId("stop").hidden = !isBusy;
}

function following(change) {
  const isFollowing = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < FOLLOWING_PX;
  change();
  if (isFollowing) scroller.scrollTop = scroller.scrollHeight;
}

function setDraft(text) {
  input.value = text;
  draft.set(text);
}

const isTouch = () => matchMedia("(pointer: coarse)").matches;
