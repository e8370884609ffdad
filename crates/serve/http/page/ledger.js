// The plan in `GET /memory`: bars against the budget, and the lines that they add up.

import { byId, el, update } from "./dom.js";
import { bytes } from "./format.js";

const LABELS = { kv_cache: "KV cache", mpi: "MPI" };

const label = (name) => LABELS[name] ?? name[0].toUpperCase() + name.slice(1).replaceAll("_", " ");

export function showLedger(ledger) {
  const isOnCards = "device_bytes" in ledger.measured;
  update(byId("plan"), [el("h2", "Memory"), ...(isOnCards ? cardsPlan(ledger) : processPlan(ledger))]);
  update(byId("lines"), [...rankTables(ledger.ranks), table(isOnCards ? "Host" : "Process", ledger.host)]);
}

/** On the CPU, one budget covers the process and its ranks. Under MPI, it has only some of them. */
function processPlan({ total, memory_limit, ranks, host, measured }) {
  const own = ranks.slice(0, Math.round((total - host.total) / ranks[0].total));
  const lines = [...own, host].flatMap((part) => part.lines);
  return [
    headline(total, memory_limit, own.length < ranks.length ? "in each process" : ""),
    bar(lines, memory_limit),
    ...inUse("In use now", measured.resident_bytes, memory_limit),
    measured.peak_bytes && fact("Peak", bytes(measured.peak_bytes)),
  ];
}

function cardsPlan({ total, memory_limit, ranks, measured }) {
  const card = (rank, index) => [
    ranks.length > 1 && fact(`GPU ${index}`, bytes(rank.total)),
    bar(rank.lines, memory_limit),
  ];
  return [
    headline(total, memory_limit, ranks.length > 1 ? "on each GPU" : "on the GPU"),
    ...ranks.flatMap(card),
    ...inUse(ranks.length > 1 ? "In use on the fullest" : "In use now", measured.device_bytes, memory_limit),
    measured.resident_bytes && fact("In use on the host", bytes(measured.resident_bytes)),
  ];
}

function headline(total, budget, where) {
  return el("p.headline", el("b", bytes(total)), ` planned of ${bytes(budget)} ${where}`);
}

/** Only Linux says what a process holds. */
function inUse(name, size, budget) {
  return size == null ? [] : [meter(size / budget), fact(name, bytes(size))];
}

function bar(lines, budget) {
  const segment = ({ name, bytes: size }) =>
    Object.assign(sized(swatch(name), size / budget), { title: `${label(name)}: ${bytes(size)}` });
  return el("div.bar", el("div", lines.filter((line) => line.bytes > 0).map(segment)));
}

/** Neighbours with the same lines share a table. */
function rankTables(ranks) {
  const spelling = ranks.map(({ lines }) => JSON.stringify(lines));
  const firsts = [...ranks.keys()].filter((index) => spelling[index] !== spelling[index - 1]);
  return firsts.map((first, place) => {
    const last = (firsts[place + 1] ?? ranks.length) - 1;
    const title = first === last ? `Rank ${first}` : `Each of ranks ${first}–${last}`;
    return table(ranks.length > 1 ? title : "Model", ranks[first]);
  });
}

function table(title, { total, lines }) {
  const row = ({ name, bytes: size, known }) =>
    el("tr", el("th", swatch(name), label(name)), el("td.known", known), el("td", bytes(size)));
  return el("table", el("caption", el("span", title), el("span", bytes(total))), el("tbody", lines.map(row)));
}

function swatch(name) {
  const node = el("i");
  node.dataset.line = name;
  return node;
}

function sized(node, share) {
  node.style.width = `${(Math.min(share, 1) * 100).toFixed(2)}%`;
  return node;
}

export const meter = (share) => el("div.meter", share > 0 && sized(el("i"), share));

export const fact = (name, value) => el("p.fact", el("span", name), el("span", value));
