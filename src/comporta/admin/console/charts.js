// Draws charts and gauges. Their bars are plain elements, so that they fit any width.

import { fill, h, note } from "./elements.js";
import { compact, day, number, timeOfDay } from "./format.js";

// Each outcome is also the CSS class that gives its bars their colour.
const OUTCOMES = {
  admitted: "Admitted",
  limited: "Limited (429)",
  refused: "Other 4xx",
  failed: "Failed (5xx)",
};
const SECONDS_IN_A_DAY = 86400;
// This names the time that one column covers, by its length in seconds.
const COLUMN_SPANS = { 10: "10 seconds", 60: "minute", 1800: "half hour", 86400: "day (UTC)" };
// Each keyboard key moves the choice by this many columns.
const KEY_STEPS = { ArrowLeft: -1, ArrowDown: -1, ArrowRight: 1, ArrowUp: 1, Home: -Infinity, End: Infinity };
const NEARLY_FULL_SHARE = 0.8;

// Each refresh builds a chart anew, so the label of its chosen column is kept here, by its description.
const chosenLabels = new Map();

const sum = (values) => values.reduce((total, value) => total + value, 0);

// Returns a bar in the outcome's colour, whose "width" or "height" is a share of its parent's.
function bar(outcome, dimension, share) {
  const element = h(`div.${outcome}`);
  element.style[dimension] = `${Math.min(share, 1) * 100}%`;
  return element;
}

// Returns the top of a chart's scale: the least round number that is not below `highest`, such as 160 for
// 130. The number is even, so that the label halfway up the scale is a whole number.
function scaleTop(highest) {
  const powerOfTen = 10 ** Math.floor(Math.log10(Math.max(highest, 1)));
  const roundNumbers = [1, 1.2, 1.6, 2, 3, 4, 6, 8, 10].map((factor) => Math.round(factor * powerOfTen));
  return roundNumbers.find((top) => top >= highest && top % 2 === 0);
}

// Each column is { label, figures, counts }, where `counts` has a number for each outcome.
// The operator chooses a column with a pointer, a finger or the arrow keys. Its figures are written below.
function columnChart(description, columns) {
  const lastIndex = columns.length - 1;
  const top = scaleTop(Math.max(...columns.map(({ counts }) => sum(Object.values(counts)))));

  function columnElement({ counts }, index) {
    const bars = Object.entries(counts)
      .filter(([, count]) => count > 0)
      .map(([outcome, count]) => bar(outcome, "height", count / top));
    return h("div.column", { onpointerenter: () => choose(index) }, bars);
  }

  function show(chosenIndex) {
    columnElements.forEach((element, index) => element.classList.toggle("chosen", index === chosenIndex));
    const { label, figures } = columns[chosenIndex];
    const text = `${label}: ${figures}`;
    slider.ariaValueNow = chosenIndex;
    slider.ariaValueText = text;
    fill(caption, text);
  }

  function choose(index) {
    // Choosing the newest column stores no label, so the choice keeps following the newest column.
    chosenLabels.set(description, index === lastIndex ? null : columns[index].label);
    show(index);
  }

  function onkeydown(event) {
    if (!Object.hasOwn(KEY_STEPS, event.key)) return;
    event.preventDefault();
    const wantedIndex = Number(slider.ariaValueNow) + KEY_STEPS[event.key];
    choose(Math.max(0, Math.min(wantedIndex, lastIndex)));
  }

  const columnElements = columns.map(columnElement);
  // To a screen reader, the chart is a slider whose value is the chosen column.
  const slider = h(
    "div.columns",
    { role: "slider", ariaLabel: description, ariaValueMax: lastIndex, tabIndex: 0, onkeydown },
    columnElements,
  );
  const caption = h("p.figures");
  const rememberedIndex = columns.findIndex(({ label }) => label === chosenLabels.get(description));
  show(rememberedIndex < 0 ? lastIndex : rememberedIndex);

  const middleIndex = Math.floor(columns.length / 2);
  const labels = [0, middleIndex, lastIndex].map((index) => h("span", {}, columns[index].label));
  const scale = [top, top / 2, 0].map((value) => h("span", {}, compact(value)));
  return h("div.chart", {}, h("div.scale", {}, scale), slider, h("div.labels", {}, labels), caption);
}

export function trafficChart({ seconds, points }) {
  function labelOf(startsAt) {
    if (seconds >= SECONDS_IN_A_DAY) return day(startsAt);
    return timeOfDay(startsAt, seconds < 60 ? "medium" : "short");
  }

  function columnOf({ starts_at, ...counts }) {
    const figures = Object.entries(counts)
      .filter(([, count]) => count > 0)
      .map(([outcome, count]) => `${OUTCOMES[outcome]} ${number(count)}`);
    return { label: labelOf(starts_at), figures: figures.join(", ") || "no requests", counts };
  }

  function legendEntry([outcome, name]) {
    const total = sum(points.map((point) => point[outcome]));
    return h("div", {}, h("dt", {}, h(`i.${outcome}`), name), h("dd", { title: name }, number(total)));
  }

  const description = `Requests per ${COLUMN_SPANS[seconds]}`;
  return [
    h("dl.totals", {}, Object.entries(OUTCOMES).map(legendEntry)),
    h("p.note", {}, description),
    columnChart(description, points.map(columnOf)),
  ];
}

export function daysChart(quota, usedByDay) {
  const columns = Object.entries(usedByDay).map(([date, used]) => ({
    label: day(date),
    figures: number(used),
    counts: { admitted: used },
  }));
  const total = h("span.note", {}, `${number(sum(Object.values(usedByDay)))} in all`);
  const heading = h("div.heading", {}, h("h3", {}, quota), total);
  return h("div.days", {}, heading, columnChart(`${quota} on each day`, columns));
}

// A gauge borrows the colours of the outcomes, to show how full it is.
function gaugeColour(share) {
  if (share >= 1) return "failed";
  return share >= NEARLY_FULL_SHARE ? "limited" : "admitted";
}

// `fullness` gives the bar its colour. It is the share that is used of everything that the account may use.
function meter(name, used, capacity, fullness) {
  const range = { ariaValueMin: 0, ariaValueMax: capacity, ariaValueNow: Math.min(used, capacity) };
  const usedBar = bar(gaugeColour(fullness), "width", capacity ? used / capacity : 1);
  const track = h("div.track", { role: "meter", ariaLabel: name, ...range }, usedBar);
  return h("div.gauge", {}, track, h("span", {}, `${number(used)} of ${number(capacity)}`));
}

export function gauge(allowance) {
  const { name, used, capacity, remaining, parts } = allowance;
  const isUnlimited = remaining === null;
  const fullness = isUnlimited ? 0 : used / Math.max(capacity, 1);
  if (parts) return quotaGauges(allowance, fullness);
  return isUnlimited ? note(`${number(used)} used`) : meter(name, used, capacity, fullness);
}

// Shows a quota's use in three parts: what its plan includes, its credits, and its overage.
function quotaGauges({ name, parts, credits }, fullness) {
  const { included, included_used, credits_used, overage_allowed, overage_used } = parts;
  const part = (label, content) => [h("dt", {}, label), h("dd", {}, content)];

  function boundedPart(label, used, capacity) {
    if (capacity === null) return part(label, `${number(used)} used, with no limit`);
    if (capacity > 0) return part(label, meter(`${name}: ${label}`, used, capacity, fullness));
    return part(label, used ? `${number(used)} of 0, and no longer in this plan` : "not in this plan");
  }

  const balance = credits < 0 ? `${number(-credits)} owed` : `${number(credits ?? 0)} left`;
  const hasCredits = credits !== null || credits_used > 0;
  const hasOverage = overage_allowed !== 0 || overage_used > 0;
  return h("dl.parts", {}, [
    boundedPart("Included", included_used, included),
    hasCredits && part("Credits", `${number(credits_used)} used, ${balance}`),
    hasOverage && boundedPart("Overage", overage_used, overage_allowed),
  ]);
}

export const allowanceName = ({ name, rate, unit }) =>
  [name, " ", h("span.note", {}, unit ? `${rate}, in ${unit}` : rate)];
