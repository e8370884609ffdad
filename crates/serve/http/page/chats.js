// The saved chats, each in a record of its own, and the dialog that lists them.
//
// A chat is `{id, updated, start, turns}`. The turns before `start` are no longer sent to the model.
// A turn is `{question, images, answer, reasoning, model, end, problem, tokens, tokensPerSecond, firstTokenSeconds}`.
// A turn without images may lack `images`.
// Its `end` is "stop", "length", "context", "stopped" or "failed". An unfinished turn has none.

import { button, byId, el } from "./dom.js";
import { counted } from "./format.js";
import { isImage, releaseImages } from "./images.js";
import * as storage from "./storage.js";

const KIND = "chat:";
const TITLE_LENGTH = 120;

export const newId = () => Date.now().toString(36) + Math.random().toString(36).slice(2, 6);

export const newChat = () => ({ id: newId(), start: 0, turns: [] });

export function loadChat(id) {
  const chat = storage.load(KIND + id);
  const isTurn = (turn) =>
    [turn?.question, turn?.answer, turn?.reasoning].every((text) => typeof text === "string") &&
    (turn.images === undefined || (Array.isArray(turn.images) && turn.images.every(isImage)));
  return Array.isArray(chat?.turns) && chat.turns.every(isTurn) ? { ...chat, id } : undefined;
}

export function saveChat(chat) {
  if (chat.turns.length === 0) storage.remove(KIND + chat.id);
  else storage.save(KIND + chat.id, { ...chat, updated: Date.now() });
}

/** The newest comes first. */
export function savedChats() {
  const readable = savedIds().map(loadChat).filter(Boolean);
  return readable.sort((one, other) => other.updated - one.updated);
}

/** Calls `listener` with the id of each chat that another tab changes. */
export function onChatChange(listener) {
  storage.onChange((name) => name.startsWith(KIND) && listener(name.slice(KIND.length)));
}

/** `open` gets the chat that is picked. `release` gets the id of one that is about to be deleted. */
export function openChats({ currentId, open, release }) {
  const [dialog, chats] = [byId("chats"), savedChats()];
  const row = (chat) => {
    const pick = button(title(chat.turns[0]), () => {
      dialog.close();
      open(chat);
    });
    pick.ariaCurrent = String(chat.id === currentId);
    const erase = button("Delete", async () => {
      if (!confirm("Delete this chat for good?")) return;
      await release(chat.id);
      storage.remove(KIND + chat.id);
      releaseImages(chat.turns.flatMap(({ images = [] }) => images));
      item.remove();
    });
    const date = new Date(chat.updated).toLocaleDateString(undefined, { month: "short", day: "numeric" });
    const item = el("li", pick, el("time", date), erase);
    return item;
  };
  const unreadable = savedIds().length - chats.length;
  byId("chat-list").replaceChildren(...chats.map(row));
  byId("chats-note").textContent =
    unreadable > 0
      ? `This version cannot read ${counted(unreadable, "saved chat")}. Nothing has been deleted.`
      : "They are kept in this browser only.";
  dialog.showModal();
}

const title = (turn) => (turn?.question.trim() ? turn.question : turn?.images?.[0]?.name)?.slice(0, TITLE_LENGTH);

function savedIds() {
  return storage.names().flatMap((name) => (name.startsWith(KIND) ? [name.slice(KIND.length)] : []));
}
