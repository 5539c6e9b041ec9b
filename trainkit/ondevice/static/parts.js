// The buttons and images that several parts of the page show.

import { el } from "./dom.js";
import { sharpen } from "./widgets.js";

const failedImages = new Set(); // keys
const attempts = new Map(); // by key: how often its image has been asked for again

export const button = (spec, attributes, isOn, ...label) => el(spec, { ...attributes, "aria-disabled": !isOn }, ...label);

/** It has a key, because an <img> whose source changes keeps showing the old image until the new one has loaded. */
export function image({ key, name }, onsettled) {
  const attempt = attempts.get(key) ?? 0;
  return el("img.pixels", {
    key: `${key} ${attempt}`, src: `api/image/${key}?attempt=${attempt}`, alt: name,
    onload: (event) => (failedImages.delete(key), sharpen(event), onsettled?.()), onerror: () => (failedImages.add(key), onsettled?.()),
  });
}

export const isLoaded = (node) => Boolean(node?.complete && node.naturalWidth);
export const hasFailed = ({ key }) => failedImages.has(key);

export function retryImages() {
  for (const key of failedImages) attempts.set(key, (attempts.get(key) ?? 0) + 1);
}
