// What the browser keeps. Each record has a version, and one that this page cannot read is never overwritten.

import { byId } from "./dom.js";

const VERSION = 1;
// Servers behind one proxy share an origin, and so a store.
export const PREFIX = `plimsoll:${location.pathname}:`;

/** A browser that blocks a site's data throws at any use of its stores. */
function attempt(work) {
  try {
    return work();
  } catch {
    return undefined;
  }
}

/** The record of that name, or undefined if there is none that this version can read. */
export function load(name) {
  const record = attempt(() => JSON.parse(localStorage.getItem(PREFIX + name)));
  return record?.version === VERSION ? record : undefined;
}

export function save(name, record) {
  const isSaved = attempt(() => {
    if (localStorage.getItem(PREFIX + name) !== null && !load(name)) return false;
    localStorage.setItem(PREFIX + name, JSON.stringify({ ...record, version: VERSION }));
    return true;
  });
  byId("unsaved").hidden = Boolean(isSaved);
}

export function remove(name) {
  attempt(() => localStorage.removeItem(PREFIX + name));
}

export function names() {
  const keys = attempt(() => Object.keys(localStorage)) ?? [];
  return keys.filter((key) => key.startsWith(PREFIX)).map((key) => key.slice(PREFIX.length));
}

/** Whether any record has this text, even one that this version cannot read. */
export function isMentioned(text) {
  return names().some((name) => attempt(() => localStorage.getItem(PREFIX + name).includes(text)));
}

/** Calls `listener` with the name of each record that another tab writes or removes. */
export function onChange(listener) {
  addEventListener("storage", ({ key }) => key?.startsWith(PREFIX) && listener(key.slice(PREFIX.length)));
}

/** A string that survives a reload, and ends with the tab. */
export function tabValue(name) {
  let value = attempt(() => sessionStorage.getItem(PREFIX + name)) ?? "";
  return {
    get: () => value,
    set(next) {
      value = next;
      attempt(() => sessionStorage.setItem(PREFIX + name, next));
    },
  };
}
