// Which keys choose which label.

const DIGITS = [..."1234567890"], LETTERS = [..."abcdefghijklmnopqrstuvwxyz"];
export const NEXT_KEY_WITHIN = 1000; // milliseconds for which "1" waits to become "10"

const isTypedAsItIs = (label) => [...label].length === 1 || /^-?\d+(\.\d+)?$/.test(label);

/** Each label's keys, by label. A number or a single character is typed as it is.
 *
 * The other labels among those `offered` get, in order, the keys that cannot be mistaken for a label.
 */
export function assignKeys(labels, offered) {
  const keys = new Map(labels.filter(isTypedAsItIs).map((label) => [label, label]));
  const taken = new Set([...keys.keys()].map((label) => label.toLowerCase()));
  const digits = labels.some((label) => /^-?\d/.test(label)) ? [] : DIGITS;
  const spare = [...digits, ...LETTERS].filter((key) => !taken.has(key));
  for (const label of offered) if (!keys.has(label) && spare.length) keys.set(label, spare.shift());
  return keys;
}

/** The `label` that typed text stands for, if any, and whether another key `canContinue` to a different one. */
export function lookUp(keys, typed) {
  const find = (fits) => [...keys].find(([, key]) => fits(key))?.[0];
  return {
    label: find((key) => key === typed) ?? find((key) => key.toLowerCase() === typed.toLowerCase()),
    canContinue: find((key) => key !== typed && key.startsWith(typed)) !== undefined,
  };
}
