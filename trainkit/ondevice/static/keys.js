// Which keys choose which label. Either one key saves a label, or a label is typed and Enter saves it: never both for one key.

const DIGITS = [..."1234567890"], LETTERS = [..."abcdefghijklmnopqrstuvwxyz"];
const MOST_KEYS = DIGITS.length + LETTERS.length;
const isNumber = (label) => /^-?\d+(\.\d+)?$/.test(label);

/** Whether labels are typed: if there are too many for a key each, or some are numbers of several characters. */
export const areTyped = (labels) => labels.length > MOST_KEYS || labels.some((label) => isNumber(label) && label.length > 1);

/** Each label's key, by label. A single character is its own, and the others get those that cannot be mistaken for a label. */
export function assignKeys(labels) {
  const keys = new Map(labels.filter((label) => [...label].length === 1).map((label) => [label, label]));
  const taken = new Set([...keys.keys()].map((label) => label.toLowerCase()));
  const digits = labels.some((label) => /^-?\d/.test(label)) ? [] : DIGITS;
  const spare = [...digits, ...LETTERS].filter((key) => !taken.has(key));
  for (const label of labels) if (!keys.has(label) && spare.length) keys.set(label, spare.shift());
  return keys;
}

export function labelOfKey(keys, pressed) {
  const find = (fits) => [...keys].find(([, key]) => fits(key))?.[0];
  return find((key) => key === pressed) ?? find((key) => key.toLowerCase() === pressed.toLowerCase());
}

/** The labels that contain the typed text, and the one `label` that it stands for, if any. A number must be typed whole. */
export function lookUp(labels, typed) {
  const folded = typed.trim().toLowerCase(), matches = labels.filter((label) => label.toLowerCase().includes(folded));
  const same = matches.filter((label) => label.toLowerCase() === folded);
  const only = same.length ? same : matches.filter((label) => !isNumber(label));
  return { matches: [...new Set([...same, ...matches])], label: labels.find((label) => label === typed.trim()) ?? (only.length === 1 ? only[0] : undefined) };
}
