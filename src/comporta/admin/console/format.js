// Writes numbers and times for people to read. Instants are shown in the browser's time zone.

const UNITS = [
  { seconds: 86400, name: "d" },
  { seconds: 3600, name: "h" },
  { seconds: 60, name: "min" },
];
const MS_IN_A_MINUTE = 60000;

// Building a formatter is slow, and one refresh of a page writes hundreds of times. So each is built once.
function timeFormatter(options) {
  const formatter = new Intl.DateTimeFormat("en-GB", options);
  return (instant) => formatter.format(new Date(instant));
}

export const number = new Intl.NumberFormat("en").format;

export const compact = new Intl.NumberFormat("en", { notation: "compact" }).format;

export const moment = timeFormatter({ dateStyle: "medium", timeStyle: "short" });

export const exactMoment = timeFormatter({ dateStyle: "medium", timeStyle: "medium" });

const TIMES_OF_DAY = {
  short: timeFormatter({ timeStyle: "short" }),
  medium: timeFormatter({ timeStyle: "medium" }),
};

export const timeOfDay = (instant, timeStyle) => TIMES_OF_DAY[timeStyle](instant);

// A date with no time is parsed as midnight in UTC. It is written in UTC too, so that it stays the same day.
export const day = timeFormatter({ day: "numeric", month: "short", timeZone: "UTC" });

const monthAndYear = timeFormatter({ month: "long", year: "numeric", timeZone: "UTC" });

// Turns "2030-01" into "January 2030". Any other text stays as it is.
export const monthName = (month) => (/^\d{4}-(0[1-9]|1[0-2])$/.test(month) ? monthAndYear(month) : month);

// Uses the largest unit that fits at least twice. So 90 seconds are "90 s", and 120 seconds are "2 min".
export function duration(seconds) {
  const unit = UNITS.find((each) => seconds >= 2 * each.seconds) ?? { seconds: 1, name: "s" };
  return `${Math.round(seconds / unit.seconds)} ${unit.name}`;
}

// Returns an instant as the value of a datetime-local input, such as "2030-01-31T18:00".
export function localInputValue(instant) {
  if (!instant) return "";
  const date = new Date(instant);
  // `toISOString` always writes UTC, so the date is first shifted by the offset of the browser's time zone.
  const shifted = new Date(date - date.getTimezoneOffset() * MS_IN_A_MINUTE);
  return shifted.toISOString().slice(0, "2030-01-31T18:00".length);
}
