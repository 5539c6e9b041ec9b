// A reply's Markdown as elements. No HTML in it is ever parsed, no image is fetched, and only http links are links.

import { el } from "./dom.js";

const MAX_DEPTH = 8; // of lists, quotes and emphasis within each other
const FENCE = /^ {0,3}(`{3,}|~{3,})[^`]*$/, HEADING = /^ {0,3}#{1,6} +(.*)$/, RULE = /^ {0,3}([-*_])( *\1){2,} *$/;
const ITEM = /^( *)([-*+]|\d{1,9}[.)]) +/, QUOTE = /^ {0,3}> ?/, TABLE_RULE = /^[ |:-]*-[ |:-]*$/;
// Each part has a limit on its length, so that a long reply without closing marks is still quick.
const INLINE = /\\([!-/:-@[-`{-~])|(`{1,3})(.{1,2000}?)\2|\*\*(\S.{0,2000}?)\*\*|(?<![\w*])\*([^\s*][^*]{0,2000}?)(?<!\s)\*|(?<!\w)_([^\s_][^_]{0,2000}?)(?<!\s)_(?!\w)|!?\[([^\]\n]{1,500})\]\((https?:\/\/[^\s)]{1,2000})\)/g;

function inline(text, depth) {
  if (depth > MAX_DEPTH) return text;
  let position = 0;
  const parts = [...text.matchAll(INLINE)].map(({ 0: whole, 1: escaped, 3: code, 4: bold, 5: starred, 6: underscored, 7: words, 8: href, index }) => {
    const before = text.slice(position, index), inner = (own) => inline(own, depth + 1);
    position = index + whole.length;
    if (href) return [before, el("a", { href, target: "_blank", rel: "noopener noreferrer" }, inner(words)), words !== href && el("span.muted", ` (${href})`)];
    return [before, escaped ?? (code ? el("code", code) : bold ? el("strong", inner(bold)) : el("em", inner(starred ?? underscored)))];
  });
  return [parts, text.slice(position)];
}

const isTable = (lines, at) => lines[at].includes("|") && lines[at + 1]?.includes("|") && TABLE_RULE.test(lines[at + 1]);
const cellsOf = (line) => line.trim().replace(/^\||\|$/g, "").split(/(?<!\\)\|/).map((cell) => cell.trim());

export function markdown(text, depth = 0) {
  const lines = text.split(/\r?\n/), blocks = [], inner = (own) => (depth < MAX_DEPTH ? markdown(own.join("\n"), depth + 1) : own.join("\n"));
  let at = 0;
  const takeWhile = (fits) => {
    const start = at;
    while (at < lines.length && fits(lines[at])) at++;
    return lines.slice(start, at);
  };
  while (at < lines.length) {
    const line = lines[at], fence = line.match(FENCE)?.[1], item = line.match(ITEM);
    if (!line.trim()) at++;
    else if (fence) {
      at++;
      blocks.push(el("pre", { tabindex: 0 }, takeWhile((own) => !own.trimStart().startsWith(fence)).join("\n")));
      at++;
    } else if (HEADING.test(line)) blocks.push(el("h3", inline(lines[at++].match(HEADING)[1], depth)));
    else if (RULE.test(line)) blocks.push(el("hr")), at++;
    else if (QUOTE.test(line)) blocks.push(el("blockquote", inner(takeWhile((own) => QUOTE.test(own)).map((own) => own.replace(QUOTE, "")))));
    else if (item) {
      const isNumbered = (marker) => /\d/.test(marker), items = [];
      for (let next; (next = lines[at]?.match(ITEM)) && next[1].length <= item[1].length && isNumbered(next[2]) === isNumbered(item[2]); ) {
        const first = lines[at++].slice(next[0].length), indent = new RegExp(`^ {0,${next[0].length}}`);
        const rest = takeWhile((own) => !own.trim() || own.startsWith(`${item[1]} `)).map((own) => own.replace(indent, ""));
        items.push(el("li", { value: isNumbered(next[2]) ? parseInt(next[2]) : null }, inner([first, ...rest])));
      }
      blocks.push(el(isNumbered(item[2]) ? "ol" : "ul", items));
    } else if (isTable(lines, at)) {
      const [heading, , ...rows] = takeWhile((own) => own.includes("|")).map(cellsOf);
      const row = (tag) => (cells) => el("tr", cells.map((cell) => el(tag, inline(cell, depth))));
      blocks.push(el("div.scroll", el("table", row("th")(heading), rows.map(row("td")))));
    } else {
      const startsBlock = (own) => !own.trim() || [FENCE, HEADING, QUOTE, ITEM].some((pattern) => pattern.test(own)) || isTable(lines, at);
      blocks.push(el("p.text", { dir: "auto" }, inline([lines[at++], ...takeWhile((own) => !startsBlock(own))].join("\n"), depth)));
    }
  }
  return blocks;
}
