// Formats numbers so that rounding never makes one look exact: 2.0004 is not shown as 2.

const MAX_DIGITS = 15; // further digits of a double are rounding error

/** Returns `value` with at least three significant digits, and more until its last digit is not a rounded zero. */
function formatNumber(value) {
  if (typeof value !== "number") return value == null ? "–" : formatValue(value);
  if (value === 0) return "0"; // also for -0
  const magnitude = Math.abs(value);
  const exactValue = Number(value.toPrecision(MAX_DIGITS));
  const isExponential = magnitude < 1e-3 || magnitude >= 1e15;
  let digits = isExponential || magnitude < 1 ? 3 : Math.max(4, Math.floor(Math.log10(magnitude)) + 2);
  const isInexactZero = () =>
    Number(value.toPrecision(digits)) !== exactValue && value.toExponential(digits - 1).includes("0e");
  while (digits < MAX_DIGITS && isInexactZero()) digits += 1;
  return formatDigits(value, digits, isExponential);
}

/** Returns `value` rounded to `digits` significant digits, without trailing zeros. */
function formatDigits(value, digits, isExponential) {
  if (isExponential) return Number(value.toPrecision(digits)).toExponential().replace("+", "");
  return value.toLocaleString("en", { maximumSignificantDigits: digits });
}

/** Returns an element with the rounded `value`, whose tooltip has every digit. */
const renderNumber = (selector, value, format = formatNumber) =>
  createElement(selector, typeof value === "number" ? { title: String(value) } : {}, format(value));
const formatSigned = (value) => (value > 0 ? "+" : "") + formatNumber(value);
const formatCount = (count, noun) => `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;
