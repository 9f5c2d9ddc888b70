// Numbers and times as people read them. Instants are shown in the browser's time zone.

export const number = (value) => value.toLocaleString("en");

export const compact = (value) => value.toLocaleString("en", { notation: "compact" });

export const moment = (instant) =>
  new Date(instant).toLocaleString("en-GB", { dateStyle: "medium", timeStyle: "short" });

export const exactMoment = (instant) =>
  new Date(instant).toLocaleString("en-GB", { dateStyle: "medium", timeStyle: "medium" });

export const timeOfDay = (instant, timeStyle) => new Date(instant).toLocaleTimeString("en-GB", { timeStyle });

export const day = (date) =>
  new Date(date).toLocaleDateString("en-GB", { day: "numeric", month: "short", timeZone: "UTC" });

export function duration(seconds) {
  const [size, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([size]) => seconds >= 2 * size) ?? [1, "s"];
  return `${Math.round(seconds / size)} ${unit}`;
}

// As the value of a datetime-local input.
export function localInput(instant) {
  if (!instant) return "";
  const date = new Date(instant);
  return new Date(date - date.getTimezoneOffset() * 60000).toISOString().slice(0, 16);
}
