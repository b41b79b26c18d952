// A message's content is a text, or a list of texts and pictures. Only `data:` URLs are ever shown.

import { h } from "./dom.js";

/** @typedef {import("./transcript.js").Message["content"]} Content */
/** @typedef {import("./api.js").Schemas["StoredPart"]} Part */

export const TYPES = "image/png,image/jpeg,image/webp,image/gif";

/** @param {Content} content @returns {Part[]} */
export function partsOf(content) {
  return typeof content === "string" ? [{ type: "text", text: content }] : (content ?? []);
}

/** @param {Content} content */
export function textOf(content) {
  return partsOf(content)
    .flatMap((part) => (part.type === "text" ? [part.text] : []))
    .join("\n");
}

/** @param {Content} content */
export function picturesOf(content) {
  return partsOf(content).flatMap((part) => (part.type === "text" ? [] : [part.image_url.url]));
}

/** The pictures come first, as most models were trained. @param {string} text @param {string[]} urls @returns {Content} */
export function contentOf(text, urls) {
  if (urls.length === 0) return text;
  /** @type {Part[]} */
  const pictures = urls.map((url) => ({ type: "image_url", image_url: { url } }));
  return text ? [...pictures, { type: "text", text }] : pictures;
}

/** @param {string} url */
export function picture(url) {
  return h("img", { class: "picture", src: url, alt: "A picture" });
}

/** @param {File} file @returns {Promise<string>} */
export function readAsUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(String(reader.result));
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}
