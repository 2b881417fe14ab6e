// Figures as text. One that was not measured is `null`, and shows as a dash.

const orDash = (format) => (value) => (value === null || value === undefined ? "–" : format(value));
const formatter = (options) => new Intl.NumberFormat("en-US", options).format;
const threeDigits = formatter({ maximumSignificantDigits: 3 });
const whole = formatter({ maximumFractionDigits: 0 });
const cents = formatter({ style: "currency", currency: "USD" });

export const count = orDash(whole);
export const number = orDash((value) => (value >= 100 ? whole(value) : threeDigits(Number(value.toFixed(2)))));
export const compact = formatter({ notation: "compact", maximumSignificantDigits: 3 });
export const time = orDash((ms) => (ms < 999.5 ? `${number(ms)} ms` : `${number(ms / 1000)} s`));
export const percent = orDash((ratio) => `${(100 * ratio).toFixed(ratio > 0 && ratio < 0.1 ? 1 : 0)}%`);
export const dollars = orDash((value) => (value >= 0.1 || value === 0 ? cents(value) : `$${threeDigits(value)}`));
export const clock = (unixMs) => new Date(unixMs).toLocaleTimeString("en-GB");
