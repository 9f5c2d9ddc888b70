// Bars made of plain elements, so that they fit any width.

import { h } from "./elements.js";
import { compact, day, number, timeOfDay } from "./format.js";

const OUTCOMES = { admitted: "Admitted", limited: "Limited (429)", refused: "Other 4xx", failed: "Failed (5xx)" };

const STRETCHES = { 10: "10 seconds", 60: "minute", 1800: "half hour", 86400: "day (UTC)" };

const sum = (values) => values.reduce((total, value) => total + value, 0);

function sized(element, side, share) {
  element.style[side] = `${Math.min(share, 1) * 100}%`;
  return element;
}

// The least round number above `value` whose half is whole.
function roundUp(value) {
  const step = 10 ** Math.floor(Math.log10(Math.max(value, 1)));
  return [1, 1.2, 1.6, 2, 3, 4, 6, 8, 10].map((times) => Math.round(times * step))
    .find((top) => top >= value && top % 2 === 0);
}

// Each column is { label, title, parts }, where parts has a count for each outcome.
function columns(description, data) {
  const top = roundUp(Math.max(...data.map(({ parts }) => sum(Object.values(parts)))));
  const column = ({ title, parts }) => h("div.column", { title }, Object.entries(parts).map(
    ([outcome, count]) => count > 0 && sized(h(`div.${outcome}`), "height", count / top)));
  const labels = [0, data.length >> 1, data.length - 1].map((place) => h("span", {}, data[place].label));
  return h("div.chart", { role: "img", ariaLabel: description },
    h("div.scale", {}, [top, top / 2, 0].map((value) => h("span", {}, compact(value)))),
    h("div.columns", {}, data.map(column)),
    h("div.labels", {}, labels));
}

export function trafficChart({ seconds, points }) {
  const label = (at) => (seconds >= 86400 ? day(at) : timeOfDay(at, seconds < 60 ? "medium" : "short"));
  const data = points.map(({ starts_at, ...parts }) => ({
    label: label(starts_at),
    title: [label(starts_at), ...Object.entries(parts).map(([name, count]) => `${OUTCOMES[name]}: ${number(count)}`)].join("\n"),
    parts,
  }));
  const totals = Object.entries(OUTCOMES).map(([outcome, name]) => h("div", {},
    h("dt", {}, h(`i.${outcome}`), name),
    h("dd", { title: name }, number(sum(points.map((point) => point[outcome]))))));
  const description = `Requests per ${STRETCHES[seconds]}`;
  return [h("dl.totals", {}, totals), h("p.note", {}, description), columns(description, data)];
}

export function daysChart(quota, days) {
  const data = Object.entries(days).map(([date, admitted]) =>
    ({ label: day(date), title: `${day(date)}: ${number(admitted)}`, parts: { admitted } }));
  const total = h("span.note", {}, `${number(sum(Object.values(days)))} in all`);
  return h("div.days", {}, h("div.heading", {}, h("h3", {}, quota), total), columns(`${quota} on each day`, data));
}

export function gauge({ name, used, capacity }) {
  const share = used / capacity;
  const tone = share >= 1 ? "failed" : share >= 0.8 ? "limited" : "admitted";
  const range = { ariaValueMin: 0, ariaValueMax: capacity, ariaValueNow: Math.min(used, capacity) };
  return h("div.gauge", {},
    h("div.track", { role: "meter", ariaLabel: name, ...range }, sized(h(`div.${tone}`), "width", share)),
    h("span", {}, `${number(used)} of ${number(capacity)}`));
}

export const allowanceName = ({ name, rate }) =>
  [name === "default" ? "Requests" : name, " ", h("span.note", {}, rate)];
