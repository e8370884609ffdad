// The images of chats. A chat's record has only `{id, name}` for each, and the files are in IndexedDB: one photo
// would fill localStorage.

import { byId, el } from "./dom.js";
import { isMentioned, PREFIX } from "./storage.js";

const STORE = "files";
/** An image that no saved chat has may be in another tab's draft, so it is kept this long. */
const ORPHAN_MS = 7 * 24 * 3600 * 1000;

/** Those that the browser has not saved, or not yet. */
const unsaved = new Map();
let database;

/** Runs one request in a transaction, and gives its result once that is committed. */
async function inStore(mode, request) {
  database ??= new Promise((resolve, reject) => {
    const opening = indexedDB.open(`${PREFIX}images`);
    opening.onupgradeneeded = () => opening.result.createObjectStore(STORE);
    opening.onsuccess = () => resolve(opening.result);
    opening.onerror = () => reject(opening.error);
  });
  const transaction = (await database).transaction(STORE, mode);
  const made = request(transaction.objectStore(STORE));
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(made.result);
    transaction.onabort = () => reject(transaction.error);
  });
}

/** `blob` must be in memory, since a file that was picked may change or move. */
export function keepImage(blob, name) {
  const id = `image-${Date.now().toString(36)}-${Math.random().toString(36).slice(2)}`;
  unsaved.set(id, blob);
  const warn = () => byId("unsaved-image").toggleAttribute("hidden", false);
  inStore("readwrite", (store) => store.put(blob, id)).then(() => unsaved.delete(id), warn);
  return { id, name };
}

/** Undefined if the browser has lost it. */
const load = async (id) => unsaved.get(id) ?? inStore("readonly", (store) => store.get(id)).catch(() => undefined);

/** Deletes those of the images that no saved chat has. */
export function releaseImages(images) {
  for (const { id } of images.filter(({ id }) => !isMentioned(id))) {
    unsaved.delete(id);
    inStore("readwrite", (store) => store.delete(id)).catch(() => {});
  }
}

/** `drafted` are in this tab's draft, to which Edit may have moved an old one. */
export async function releaseOrphans(drafted) {
  const ids = await inStore("readonly", (store) => store.getAllKeys()).catch(() => []);
  const isOld = (id) => Date.now() - Number.parseInt(id.split("-")[1], 36) > ORPHAN_MS;
  releaseImages(ids.filter((id) => isOld(id) && !drafted.some((image) => image.id === id)).map((id) => ({ id })));
}

export const isImage = (image) => typeof image?.id === "string" && typeof image.name === "string";

/** As a part of a message. */
export async function imagePart({ id }) {
  const blob = await load(id);
  const url = await new Promise((resolve) => {
    if (!blob) return resolve();
    const reader = Object.assign(new FileReader(), { onloadend: () => resolve(reader.result) });
    reader.readAsDataURL(blob);
  });
  return url ? { type: "image_url", image_url: { url } } : { type: "text", text: "(An image has been lost here.)" };
}

export function thumbnail({ id, name }) {
  const node = Object.assign(el("img"), { alt: name, title: name });
  load(id).then((blob) => {
    if (!blob) return node.replaceWith(el("span.lost", `The browser no longer has ${name}.`));
    node.src = URL.createObjectURL(blob);
    node.onload = () => URL.revokeObjectURL(node.src);
  });
  return node;
}
