// Bars made of plain elements, so that they fit any width.

import { fill, h } from "./elements.js";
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

const STEPS = { ArrowLeft: -1, ArrowDown: -1, ArrowRight: 1, ArrowUp: 1, Home: -Infinity, End: Infinity };

const chosenColumns = new Map();  // the label in each chart, which outlasts a refresh

// Each column is { label, figures, parts }, where parts has a count for each outcome.
// A pointer, a finger or the arrow keys choose the one whose figures are written below.
function columns(description, data) {
  const top = roundUp(Math.max(...data.map(({ parts }) => sum(Object.values(parts)))));
  const bars = data.map(({ parts }, place) => h("div.column", { onpointerenter: () => choose(place) },
    Object.entries(parts).map(([outcome, count]) => count > 0 && sized(h(`div.${outcome}`), "height", count / top))));
  const onkeydown = (event) => {
    if (!Object.hasOwn(STEPS, event.key)) return;
    event.preventDefault();
    choose(Math.max(0, Math.min(Number(slider.ariaValueNow) + STEPS[event.key], data.length - 1)));
  };
  const slider = h("div.columns", { role: "slider", ariaLabel: description, ariaValueMax: data.length - 1, tabIndex: 0, onkeydown }, bars);
  const figures = h("p.figures");
  const show = (place) => {
    bars.forEach((bar, each) => bar.classList.toggle("chosen", each === place));
    slider.ariaValueNow = place;
    fill(figures, slider.ariaValueText = `${data[place].label}: ${data[place].figures}`);
  };
  const choose = (place) => {
    chosenColumns.set(description, place === data.length - 1 ? null : data[place].label);
    show(place);
  };
  const chosen = data.findIndex(({ label }) => label === chosenColumns.get(description));
  show(chosen < 0 ? data.length - 1 : chosen);
  const labels = [0, data.length >> 1, data.length - 1].map((place) => h("span", {}, data[place].label));
  return h("div.chart", {},
    h("div.scale", {}, [top, top / 2, 0].map((value) => h("span", {}, compact(value)))),
    slider, h("div.labels", {}, labels), figures);
}

export function trafficChart({ seconds, points }) {
  const label = (at) => (seconds >= 86400 ? day(at) : timeOfDay(at, seconds < 60 ? "medium" : "short"));
  const data = points.map(({ starts_at, ...parts }) => ({
    label: label(starts_at),
    figures: Object.entries(parts).filter(([, count]) => count > 0)
      .map(([name, count]) => `${OUTCOMES[name]} ${number(count)}`).join(", ") || "no requests",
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
    ({ label: day(date), figures: number(admitted), parts: { admitted } }));
  const total = h("span.note", {}, `${number(sum(Object.values(days)))} in all`);
  return h("div.days", {}, h("div.heading", {}, h("h3", {}, quota), total), columns(`${quota} on each day`, data));
}

export function gauge({ name, used, capacity, remaining }) {
  if (remaining === null) return h("p.note", {}, `${number(used)} used`);
  const share = capacity ? used / capacity : 1;
  const tone = share >= 1 ? "failed" : share >= 0.8 ? "limited" : "admitted";
  const range = { ariaValueMin: 0, ariaValueMax: capacity, ariaValueNow: Math.min(used, capacity) };
  return h("div.gauge", {},
    h("div.track", { role: "meter", ariaLabel: name, ...range }, sized(h(`div.${tone}`), "width", share)),
    h("span", {}, `${number(used)} of ${number(capacity)}`));
}

export const allowanceName = ({ name, rate, unit }) =>
  [name, " ", h("span.note", {}, unit ? `${rate}, in ${unit}` : rate)];
