// Which words of two texts differ. Whole words are marked, so that scripts whose letters join keep their shapes.

const MAX_CELLS = 4e6; // of the table; beyond it, all between the common start and end counts as different
const MAX_CACHED = 200; // pairs of texts; the page asks for the same ones at every poll
const cache = new Map();
const segmenter = new Intl.Segmenter(undefined, { granularity: "word" });

const words = (text) => Array.from(segmenter.segment(text), (part) => part.segment);

/** For each text, its spans as [text, differs], by the longest common subsequence of their words. */
export function differences(first, second) {
  const key = JSON.stringify([first, second]);
  if (cache.size > MAX_CACHED) cache.clear();
  if (!cache.has(key)) cache.set(key, compare(first, second));
  return cache.get(key);
}

function compare(first, second) {
  const texts = [words(first), words(second)];
  const [a, b] = texts.map((list) => list.map((word) => word.normalize()));
  const marks = [a, b].map((list) => list.map(() => true));
  const match = (i, j) => (marks[0][i] = marks[1][j] = false);
  let start = 0, endA = a.length, endB = b.length;
  while (start < endA && start < endB && a[start] === b[start]) match(start, start++);
  while (start < endA && start < endB && a[endA - 1] === b[endB - 1]) match(--endA, --endB);
  const rows = endA - start, columns = endB - start;
  if (rows * columns <= MAX_CELLS) {
    // A word is worth more than the spaces around it, or the spaces alone would be lined up.
    const worth = (i, j) => (a[start + i] !== b[start + j] ? 0 : a[start + i].trim() ? 4 : 1);
    const best = Array.from({ length: rows + 1 }, () => new Uint32Array(columns + 1));
    for (let i = rows - 1; i >= 0; i--) {
      for (let j = columns - 1; j >= 0; j--) best[i][j] = Math.max(best[i + 1][j + 1] + worth(i, j), best[i + 1][j], best[i][j + 1]);
    }
    for (let i = 0, j = 0; i < rows && j < columns; ) {
      if (worth(i, j) && best[i][j] === best[i + 1][j + 1] + worth(i, j)) match(start + i++, start + j++);
      else if (best[i + 1][j] >= best[i][j + 1]) i++;
      else j++;
    }
  }
  return texts.map((list, side) => joined(list, marks[side]));
}

function joined(list, marks) {
  const stretches = [];
  list.forEach((word, place) => {
    const differs = marks[place] || (word === " " && marks[place - 1] === true && marks[place + 1] === true);
    if (stretches.at(-1)?.[1] === differs) stretches.at(-1)[0] += word;
    else stretches.push([word, differs]);
  });
  return stretches;
}
