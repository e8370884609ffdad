// The images of the message that is being written: picked, pasted or dropped.

import { button, byId, el } from "./dom.js";
import { counted } from "./format.js";
import { isImage, keepImage, releaseImages, thumbnail } from "./images.js";
import { currentModel } from "./models.js";
import { tabValue } from "./storage.js";

const picker = byId("image-picker");
const saved = tabValue("draft-images");
let images = [];

export const attached = () => images;

export function setAttached(next) {
  images = next;
  saved.set(JSON.stringify(images));
  byId("attached").replaceChildren(...images.map(tile));
  byId("attach-note").hidden = true;
}

export function startAttachments() {
  setAttached(JSON.parse(saved.get() || "[]").filter(isImage));
  byId("attach").addEventListener("click", () => picker.click());
  picker.addEventListener("change", () => {
    attach([...picker.files]);
    picker.value = "";
  });
  byId("question").addEventListener("paste", (event) => {
    const { files, types } = event.clipboardData;
    // A spreadsheet or a word processor copies a picture of the text together with the text.
    if (files.length === 0 || (types.includes("text/plain") && types.includes("text/html"))) return;
    if (types.includes("text/plain") && !currentModel()?.max_images) return;
    event.preventDefault();
    attach([...files]);
  });
  // Otherwise the browser would leave the page for the file.
  addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
  addEventListener("drop", (event) => {
    if (event.dataTransfer.files.length === 0) return;
    event.preventDefault();
    attach([...event.dataTransfer.files]);
  });
}

async function attach(files) {
  const refusals = new Set();
  for (const file of files) {
    const blob = await readable(file);
    const most = currentModel()?.max_images ?? 0;
    if (most === 0) refusals.add("This model takes no images.");
    else if (images.length >= most) refusals.add(`This model takes ${counted(most, "image")} at most.`);
    else if (!blob) refusals.add(`${file.name} is not a PNG, JPEG, WebP or GIF that can be read.`);
    else setAttached([...images, keepImage(blob, file.name)]);
  }
  Object.assign(byId("attach-note"), { textContent: [...refusals].join(" "), hidden: refusals.size === 0 });
}

/** A copy of the file, if it is an image of a kind that the server takes. */
async function readable(file) {
  if (!picker.accept.split(",").includes(file.type)) return undefined;
  try {
    const blob = new Blob([await file.arrayBuffer()], { type: file.type });
    (await createImageBitmap(blob)).close();
    return blob;
  } catch {
    return undefined;
  }
}

function tile(image) {
  const remove = button("×", () => {
    setAttached(images.filter((other) => other !== image));
    releaseImages([image]);
  });
  remove.ariaLabel = `Remove ${image.name}`;
  return el("li", thumbnail(image), remove);
}
