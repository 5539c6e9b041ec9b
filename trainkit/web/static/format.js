// Numbers, times and sizes as text.

export function number(value, digits = 4) {
  if (typeof value !== "number") return "–";
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e15)) return value.toExponential(2);
  return value.toLocaleString("en", size >= 10 ** digits || Number.isInteger(value)
    ? { maximumFractionDigits: 0 } : { minimumSignificantDigits: digits, maximumSignificantDigits: digits });
}

/** As Python rounds it, so that it agrees with the server's sentences: 92.25 is 92.2. */
export function percent(share) {
  if (typeof share !== "number") return "–";
  return `${(100 * share - ((100 * share) % 1 === 0.25 ? 0.01 : 0)).toFixed(1)}%`;
}

export function duration(seconds) {
  const whole = Math.round(seconds), two = (part) => String(Math.floor(part)).padStart(2, "0");
  if (whole >= 172800) return `${Math.floor(whole / 86400)} days`;
  if (whole >= 3600) return `${Math.floor(whole / 3600)}h ${two((whole % 3600) / 60)}m`;
  return whole >= 60 ? `${Math.floor(whole / 60)}m ${two(whole % 60)}s` : `${whole}s`;
}

export function size(bytes) {
  const unit = Math.min(4, Math.floor(Math.log10(Math.max(1, bytes)) / 3));
  return `${+(bytes / 1000 ** unit).toPrecision(3)} ${["B", "kB", "MB", "GB", "TB"][unit]}`;
}

export const shown = (value) => (value == null ? "–" : typeof value === "object" ? JSON.stringify(value) : String(value));
