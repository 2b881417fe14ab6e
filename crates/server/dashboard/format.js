// Figures as text, each rounded once. One that was not measured is `null`, and shows as a dash.

const orDash = (format) => (value) => (value === null || value === undefined ? "–" : format(value));
const formatter = (options) => new Intl.NumberFormat("en-US", options).format;
const threeDigits = formatter({ maximumSignificantDigits: 3 });
const oneDigit = formatter({ maximumSignificantDigits: 1 });
const twoDecimals = formatter({ maximumFractionDigits: 2 });
const whole = formatter({ maximumFractionDigits: 0 });
const cents = formatter({ style: "currency", currency: "USD" });
const wholePercent = formatter({ style: "percent" });
const finePercent = formatter({ style: "percent", maximumFractionDigits: 1 });

export const count = orDash(whole);
export const number = orDash((value) => {
  if (value >= 100) return whole(value);
  if (value >= 1) return threeDigits(value);
  return value >= 0.01 ? twoDecimals(value) : oneDigit(value);
});
export const compact = formatter({ notation: "compact", maximumSignificantDigits: 3 });
export const time = orDash((ms) => (ms < 999.5 ? `${number(ms)} ms` : `${number(ms / 1000)} s`));
/** Only all is 100%, and only none is 0%. */
export const percent = orDash((ratio) => {
  if (ratio > 0 && ratio < 0.0005) return "<0.1%";
  if (ratio >= 0.9995 && ratio < 1) return ">99.9%";
  return ratio < 0.1 || ratio >= 0.995 ? finePercent(ratio) : wholePercent(ratio);
});
export const dollars = orDash((value) => (value >= 0.1 || value === 0 ? cents(value) : `$${threeDigits(value)}`));
export const clock = (unixMs) => new Date(unixMs).toLocaleTimeString("en-GB");
