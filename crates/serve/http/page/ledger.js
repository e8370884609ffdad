// The plan in `GET /memory`: bars against the budget, and the lines that they add up.

import { byId, el, update } from "./dom.js";
import { bytes } from "./format.js";

const LABELS = { kv_cache: "KV cache", mpi: "MPI" };

const label = (name) => LABELS[name] ?? name[0].toUpperCase() + name.slice(1).replaceAll("_", " ");

export function showLedger(ledger) {
  const isOnCards = "device_bytes" in ledger.measured;
  update(byId("plan"), isOnCards ? cardsPlan(ledger) : processPlan(ledger));
  update(byId("lines"), [...rankTables(ledger.ranks), table(isOnCards ? "Host" : "Process", ledger.host)]);
}

/** On the CPU, one budget covers the process and its ranks. Under MPI, it has only some of them. */
function processPlan(ledger) {
  const { total, ranks, host, measured } = ledger;
  const own = ranks.slice(0, Math.round((total - host.total) / ranks[0].total));
  const lines = [...own, host].flatMap((part) => part.lines);
  return [
    ...headline(ledger, own.length < ranks.length ? "of each process" : ""),
    bar(ledger, lines),
    ...inUse(ledger, "In use now", measured.resident_bytes),
    measured.peak_bytes && fact("Peak", bytes(measured.peak_bytes)),
  ];
}

function cardsPlan(ledger) {
  const { ranks, measured } = ledger;
  const isOne = ranks.length === 1;
  return [
    ...headline(ledger, isOne ? "of the GPU" : "of each GPU"),
    ...ranks.flatMap((rank, index) => [!isOne && fact(`GPU ${index}`, bytes(rank.total)), bar(ledger, rank.lines)]),
    ...inUse(ledger, isOne ? "In use now" : "In use on the fullest", measured.device_bytes),
    measured.resident_bytes && fact("In use on the host", bytes(measured.resident_bytes)),
  ];
}

function headline({ total, memory_limit }, whose) {
  const sizes = el("p.headline", el("b", bytes(total)), ` planned of ${bytes(memory_limit)}`);
  return [el("h2", "Memory", el("span", whose)), sizes];
}

/** The bytes that a bar's width stands for. A plan far under its budget would be a sliver, so its bar has a break. */
const scale = ({ total, memory_limit }) => (total < memory_limit / 4 ? total / 0.7 : memory_limit);

function bar(ledger, lines) {
  const segment = ({ name, bytes: size }) =>
    Object.assign(sized(swatch(name), size / scale(ledger)), { title: `${label(name)}: ${bytes(size)}` });
  return el(scale(ledger) < ledger.memory_limit ? "div.bar.broken" : "div.bar", el("div", lines.map(segment)));
}

/** Only Linux says what a process holds. */
function inUse(ledger, name, size) {
  return size == null ? [] : [meter(size / scale(ledger)), fact(name, bytes(size))];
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
