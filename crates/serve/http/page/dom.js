// Small helpers for the document. Strings only ever become text nodes.

export const byId = (id) => document.getElementById(id);

/** `el("p.note", "text", child)`. Children that are false, null or undefined are left out. */
export function el(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  if (classes.length > 0) node.className = classes.join(" ");
  node.append(...children.flat().filter((child) => child !== false && child != null));
  return node;
}

export function button(label, onclick) {
  return Object.assign(el("button", label), { type: "button", onclick });
}

/** Leaves alone the children that are already right, so that they keep the reader's selection and focus. */
export function update(parent, children) {
  const [present, wanted] = [[...parent.childNodes], children.filter(Boolean)];
  wanted.forEach((child, index) => {
    if (!present[index]) parent.append(child);
    else if (!present[index].isEqualNode(child)) present[index].replaceWith(child);
  });
  for (const extra of present.slice(wanted.length)) extra.remove();
}

export function copyButton(text) {
  const node = button("Copy", async () => {
    node.textContent = (await copy(text)) ? "Copied" : "Not copied";
    setTimeout(() => node.replaceChildren("Copy"), 1500);
  });
  return node;
}

async function copy(text) {
  if (isSecureContext) {
    return navigator.clipboard.writeText(text).then(
      () => true,
      () => false,
    );
  }
  // A server on another machine is reached over plain HTTP, where there is no `navigator.clipboard`.
  const fill = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill);
  const isCopied = document.execCommand("copy");
  document.removeEventListener("copy", fill);
  return isCopied;
}
