// Numbers for axes and tooltips. Those in tables come spelled from the server.

const SCALES = {
  Nanoseconds: { step: 1000, names: ["ns", "µs", "ms", "s"] },
  Bytes: { step: 1024, names: ["B", "KiB", "MiB", "GiB", "TiB"] },
};

const WHOLE_NUMBERS = new Intl.NumberFormat("en-US", { maximumFractionDigits: 0 });

/** @param {number} value */
export const count = (value) => WHOLE_NUMBERS.format(value);

/** @type {(unit: Unit, value: number) => string} */
export function quantity(unit, value) {
  if (unit === "Count" || value === 0) return count(value);
  const { step, names } = SCALES[unit];
  const power = Math.min(
    names.length - 1,
    Math.max(0, Math.floor(Math.log(value * 1.0005) / Math.log(step))),
  );
  const number = value / step ** power;
  return `${number.toFixed(power === 0 || number >= 99.95 ? 0 : number >= 9.995 ? 1 : 2)} ${names[power]}`;
}

/** Only all is 100% and only none is 0%. @param {number} share */
export function percent(share) {
  if (share === 0 || share === 1) return `${100 * share}%`;
  return share < 0.0005 ? "<0.1%" : `${Math.min(100 * share, 99.9).toFixed(1)}%`;
}

/** A time in seconds, with enough decimals to tell apart times that differ by `step`. @type {(time: number, step: number) => string} */
export const seconds = (time, step) =>
  (time / 1e9).toFixed(Math.max(0, Math.min(9, Math.ceil(-Math.log10(step / 1e9) - 1e-9))));
