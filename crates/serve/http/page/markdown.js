// A model's Markdown, as nodes. markdown-it only parses: its tokens become elements here, and no string becomes HTML.

import { copyButton, el } from "./dom.js";
import MarkdownIt from "./vendor/markdown-it.js";

/** A model in a loop can nest emphasis thousands deep, which takes a browser seconds to lay out. */
const DEPTH_MAX = 32;

const parser = new MarkdownIt({ html: false, linkify: true, breaks: true });
// What fails this test stays in the text, as the model wrote it.
parser.validateLink = (address) => /^(https?:\/\/|mailto:)/i.test(address);

export function markdown(text) {
  const root = el("div");
  build(parser.parse(text, {}), root);
  return [...root.childNodes];
}

export function codeBlock(code, language) {
  return el("figure", el("figcaption", el("span", language), copyButton(code)), el("pre", el("code", code)));
}

function build(tokens, root) {
  const open = [root];
  // The paragraphs of a tight list are hidden.
  for (const token of tokens.filter(({ hidden }) => !hidden)) {
    const parent = open.at(-1);
    if (token.type === "inline") build(token.children, parent);
    else if (token.nesting > 0) open.push(open.length > DEPTH_MAX ? parent : parent.appendChild(container(token)));
    else if (token.nesting < 0) open.pop();
    else parent.append(leaf(token));
  }
}

function container(token) {
  if (token.tag === "a") return link(token.attrGet("href") ?? "");
  const node = el(token.tag);
  if (token.tag === "ol") node.start = token.attrGet("start") ?? 1;
  if (token.tag === "th" || token.tag === "td") node.style.textAlign = token.attrGet("style")?.split(":")[1] ?? "";
  return node;
}

function leaf(token) {
  switch (token.type) {
    case "fence":
    case "code_block":
      return codeBlock(token.content.replace(/\n$/, ""), token.info.trim().split(/\s/)[0]);
    case "code_inline":
      return el("code", token.content);
    case "softbreak":
    case "hardbreak":
    case "hr":
      return el(token.tag);
    // Fetching an image would tell its host whatever the model put in the address.
    case "image":
      return link(token.attrGet("src") ?? "", `Image: ${token.content || "untitled"}`);
    default:
      return token.content;
  }
}

function link(address, ...children) {
  if (!parser.validateLink(address)) return el("span", ...children);
  const attributes = { href: address, title: address, target: "_blank", rel: "noopener noreferrer" };
  return Object.assign(el("a", ...children), attributes);
}
