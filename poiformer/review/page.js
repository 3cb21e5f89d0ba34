"use strict";
// Names and ids are inserted only as text nodes, never as markup. page.py builds `data`.
const NO_POI = -1;
const NO_ITEM = -1;
const MINUTE_MS = 60e3;
const DAY_MS = 86400e3;
const METRES_PER_DEGREE = 111195;
const MAP_HALF_SIZE = 250; // in the units of the map's viewBox
const ZOOM_STEP = 1.6;
const SVG_TAGS = ["g", "path", "circle", "text", "title"];

const data = JSON.parse(document.getElementById("data").textContent);
const stays = data.stays.map((row) => Object.fromEntries(data.fields.map((name, index) => [name, row[index]])));
const itemIndexByStay = new Map(data.items.map((item, index) => [item.stayIndex, index]));
const labels = new Map(); // from stay index to POI index
let currentItemIndex = 0;
let zoom = 1;
let isSaved = true;

const getElement = (id) => document.getElementById(id);
const toLocalMs = (stay, epochMs) => epochMs + stay.utc_offset_min * MINUTE_MS;
const getLocalArrivalMs = (stay) => toLocalMs(stay, stay.arrival_ms);
const getLocalEndMs = (stay) => toLocalMs(stay, stay.departure_ms ?? stay.arrival_ms);
const getLocalDay = (stay) => Math.floor(getLocalArrivalMs(stay) / DAY_MS);
const formatTime = (localMs) => new Date(localMs).toISOString().slice(11, 16);
const formatCount = (count) => count.toLocaleString("en");
const clamp = (value, min, max) => Math.min(Math.max(value, min), max);

/** Create an HTML or SVG element. An attribute whose value is `false` is omitted. */
function createElement(tag, attributes, ...children) {
  const element = SVG_TAGS.includes(tag)
    ? document.createElementNS(getElement("map").namespaceURI, tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "onclick") element.onclick = value;
    else if (value !== false) element.setAttribute(name, value);
  }
  element.append(...children);
  return element;
}

function createListButton(attributes, ...children) {
  return createElement("li", {}, createElement("button", attributes, ...children));
}

function getPoiName(poiIndex) {
  const poi = data.pois[poiIndex];
  return poi ? poi.name ?? poi.category ?? poi.id : "No catalogued place";
}

function formatDwell(stay) {
  if (stay.departure_ms === null) return "no departure";
  const minutes = Math.round((stay.departure_ms - stay.arrival_ms) / MINUTE_MS);
  return minutes < 60 ? `${minutes} min` : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

/** Return the offset of `point` from `stay`, in metres east and south. */
function computeOffsetM(stay, point) {
  const eastDegrees = ((point.lon - stay.lon + 540) % 360) - 180;
  const eastM = eastDegrees * METRES_PER_DEGREE * Math.cos((stay.lat * Math.PI) / 180);
  return [eastM, (stay.lat - point.lat) * METRES_PER_DEGREE];
}

/** Return the options of `item` with the digit key of each. They include its label, and NO_POI, whose digit is 0. */
function listOptions(item) {
  let digit = 0;
  const options = item.options.map((option) => ({ ...option, digit: option.poi === NO_POI ? 0 : ++digit }));
  for (const poi of [labels.get(item.stayIndex) ?? NO_POI, NO_POI]) {
    if (options.some((option) => option.poi === poi)) continue;
    options.push({ poi, reasons: [], digit: poi === NO_POI ? 0 : "" });
  }
  return options;
}

function renderDay(item) {
  const stay = stays[item.stayIndex];
  const dayStartMs = getLocalDay(stay) * DAY_MS;
  const dayEntries = [...stays.entries()].filter(([, other]) =>
    other.user_id === stay.user_id && getLocalArrivalMs(other) < dayStartMs + DAY_MS && getLocalEndMs(other) >= dayStartMs);
  const dateFormat = { weekday: "short", day: "numeric", month: "short", year: "numeric", timeZone: "UTC" };
  getElement("date").textContent = new Date(dayStartMs).toLocaleDateString("en-GB", dateFormat);
  getElement("user").textContent = `user ${stay.user_id}, local time`;
  getElement("previous-day").disabled = findAdjacentDayItem(-1) === NO_ITEM;
  getElement("next-day").disabled = findAdjacentDayItem(1) === NO_ITEM;

  const toDayPercent = (localMs) => 100 * clamp((localMs - dayStartMs) / DAY_MS, 0, 1);
  getElement("day-bar").replaceChildren(...dayEntries.map(([stayIndex, other]) => {
    const left = toDayPercent(getLocalArrivalMs(other));
    const right = toDayPercent(getLocalEndMs(other));
    const className = stayIndex === item.stayIndex ? "current" : other.predicted_poi === NO_POI ? "" : "poi";
    return createElement("div", { class: className, style: `left: ${left}%; width: ${right - left}%` });
  }));

  getElement("timeline").replaceChildren(...dayEntries.map(([stayIndex, other]) => {
    const details = [getLocalArrivalMs(other) < dayStartMs && "since an earlier day", formatDwell(other), other.role];
    return createListButton(
      {
        id: `stay-${stayIndex}`,
        "aria-current": stayIndex === item.stayIndex && "true",
        disabled: !itemIndexByStay.has(stayIndex) && "",
        onclick: () => selectItem(itemIndexByStay.get(stayIndex)),
      },
      createElement("span", {}, formatTime(getLocalArrivalMs(other))),
      createElement(
        "span",
        {},
        getPoiName(labels.get(stayIndex) ?? other.predicted_poi),
        createElement("small", {}, details.filter(Boolean).join(", ")),
      ),
      createElement("span", { class: "check-mark" }, labels.has(stayIndex) ? "✓" : ""),
    );
  }));
}

/** Return zero or one elements that list the reasons of `option` whose margin has `sign`. */
function createReasons(option, heading, sign) {
  const descriptions = option.reasons.filter(([, margin]) => margin * sign > 0).map(([description]) => description);
  if (!descriptions.length) return [];
  return [createElement("small", { class: heading }, `${heading}: ${descriptions.join("; ")}`)];
}

function renderOptions(item) {
  const stay = stays[item.stayIndex];
  const distanceByPoi = new Map(item.nearbyPois);
  const options = listOptions(item);
  getElement("stay-time").textContent = `${formatTime(getLocalArrivalMs(stay))}, ${formatDwell(stay)}`;
  getElement("stay-number").textContent = `stay ${formatCount(currentItemIndex + 1)} of ${formatCount(data.items.length)}`;
  getElement("previous-stay").disabled = currentItemIndex === 0;
  getElement("next-stay").disabled = currentItemIndex === data.items.length - 1;
  getElement("remove-label").disabled = !labels.has(item.stayIndex);

  const formatDistance = (poi) => {
    if (!distanceByPoi.has(poi)) return "";
    return distanceByPoi.get(poi) ? `${distanceByPoi.get(poi)} m away` : "inside";
  };
  getElement("options").replaceChildren(...options.map((option, index) => {
    const details = [index === 0 && "the answer", data.pois[option.poi]?.category, formatDistance(option.poi)];
    return createListButton(
      {
        id: `option-${index}`,
        "aria-pressed": String(labels.get(item.stayIndex) === option.poi),
        onclick: () => setLabel(option.poi),
      },
      createElement("b", {}, String(option.digit)),
      createElement(
        "span",
        {},
        getPoiName(option.poi),
        createElement("small", {}, details.filter(Boolean).join(", ")),
        ...createReasons(option, "for", 1),
        ...createReasons(option, "against", -1),
      ),
      createElement("span", {}, option.probability === undefined ? "" : `${Math.round(100 * option.probability)}%`),
    );
  }));

  const otherPois = [...distanceByPoi.keys()].filter((poi) => !options.some((option) => option.poi === poi));
  getElement("other-pois").hidden = !otherPois.length;
  getElement("other-pois").open = false;
  getElement("nearby").replaceChildren(...otherPois.map((poi) => createListButton(
    { id: `option-poi-${poi}`, onclick: () => setLabel(poi) },
    createElement("span", {}),
    createElement("span", {}, getPoiName(poi)),
    createElement("small", {}, formatDistance(poi)),
  )));
}

function renderMap(item) {
  const stay = stays[item.stayIndex];
  const options = listOptions(item).filter((option) => option.poi !== NO_POI);
  const distanceByPoi = new Map(item.nearbyPois);
  const getDistanceM = (poi) => distanceByPoi.get(poi) ?? Math.hypot(...computeOffsetM(stay, data.pois[poi]));
  const viewRadiusM = Math.max(50, ...options.slice(0, 4).map(({ poi }) => 1.5 * getDistanceM(poi)));
  const scale = (zoom * MAP_HALF_SIZE) / viewRadiusM; // map units per metre
  const project = (point) => computeOffsetM(stay, point).map((metres) => metres * scale);
  const createShape = (shape, attributes, ...children) => {
    const [x, y] = project(shape);
    if (shape.path) {
      const transform = `translate(${x} ${y}) scale(${scale})`;
      return createElement("path", { ...attributes, d: shape.path, transform }, ...children);
    }
    const radius = shape.radiusM ? shape.radiusM * scale : 6;
    return createElement("circle", { ...attributes, cx: x, cy: y, r: radius }, ...children);
  };

  const landCoverElements = item.landCover
    .map((index) => data.landCover[index])
    .sort((a, b) => b.isStreet - a.isStreet)
    .map((shape) => createShape(shape, { class: shape.isStreet ? "street" : "building" }));
  const poiElements = [...new Set([...distanceByPoi.keys(), ...options.map((option) => option.poi)])].map((poi) => {
    const shape = data.pois[poi];
    const classNames = [
      "poi",
      !shape.path && !shape.radiusM && "point",
      options.some((option) => option.poi === poi) && "candidate",
      labels.get(item.stayIndex) === poi && "selected",
    ];
    const attributes = { class: classNames.filter(Boolean).join(" "), onclick: () => setLabel(poi) };
    return createShape(shape, attributes, createElement("title", {}, getPoiName(poi)));
  });
  const otherStayElements = stays
    .filter((other) => other !== stay && other.user_id === stay.user_id && other.lat !== null)
    .map(project)
    .filter((xy) => xy.every((value) => Math.abs(value) < 2 * MAP_HALF_SIZE))
    .map(([cx, cy]) => createElement("circle", { class: "other-stay", cx, cy, r: 2.5 }));
  const badgePositions = [];
  const badgeElements = options.map((option) => {
    let [x, y] = project(data.pois[option.poi]).map((value) => clamp(value, 15 - MAP_HALF_SIZE, MAP_HALF_SIZE - 35));
    while (badgePositions.some(([otherX, otherY]) => Math.hypot(otherX - x, otherY - y) < 20)) x += 21;
    badgePositions.push([x, y]);
    return createElement(
      "g",
      { transform: `translate(${x} ${y})`, onclick: () => setLabel(option.poi) },
      createElement("title", {}, getPoiName(option.poi)),
      createElement("circle", { class: "badge", r: 11 }),
      createElement("text", { class: "digit" }, String(option.digit || "✓")),
    );
  });
  const scaleBarM = [1000, 500, 200, 100, 50, 20, 10, 5].find((metres) => metres * scale < 160) ?? 2;

  // Attach the POIs to measure them, and then reorder them with the smallest on top, so that a shop in a mall is clickable.
  getElement("map").replaceChildren(...landCoverElements, ...poiElements);
  const measureArea = (element) => element.getBoundingClientRect().width * element.getBoundingClientRect().height;
  const areaByElement = new Map(poiElements.map((element) => [element, measureArea(element)]));
  getElement("map").append(
    ...poiElements.sort((a, b) => areaByElement.get(b) - areaByElement.get(a)),
    ...otherStayElements,
    createElement("circle", { class: "stay accuracy", r: (stay.accuracy_m ?? 0) * scale }),
    ...badgeElements,
    createElement("path", { class: "stay", d: "M-7 -7L7 7M-7 7L7 -7" }),
    createElement("path", { class: "scale-bar", d: `M-235 238h${scaleBarM * scale}` }),
    createElement("text", { x: -235, y: 230 }, `${scaleBarM} m`),
  );
}

function renderPage() {
  const focusedId = document.activeElement.id;
  const item = data.items[currentItemIndex];
  renderDay(item);
  renderOptions(item);
  renderMap(item);
  const correctedCount = [...labels].filter(([stayIndex, poi]) => stays[stayIndex].predicted_poi !== poi).length;
  const confirmedCount = labels.size - correctedCount;
  getElement("progress").textContent = `${formatCount(confirmedCount)} confirmed, ${formatCount(correctedCount)} corrected`;
  getElement("download").disabled = !labels.size;
  // Restore the focus. If it was in the option list, move it to the prediction for the new stay.
  if (focusedId) getElement(focusedId.startsWith("option-") ? "option-0" : focusedId)?.focus({ preventScroll: true });
}

function selectItem(itemIndex) {
  if (itemIndex < 0 || itemIndex >= data.items.length) return;
  currentItemIndex = itemIndex;
  zoom = 1;
  renderPage();
}

function setZoom(value) {
  zoom = value;
  renderPage();
}

/** Return the index of the current user's first item on a later (`direction` 1) or earlier (-1) day, or NO_ITEM. */
function findAdjacentDayItem(direction) {
  const currentStay = stays[data.items[currentItemIndex].stayIndex];
  const dayOffsets = data.items.map(({ stayIndex }) => {
    const stay = stays[stayIndex];
    return stay.user_id === currentStay.user_id ? direction * (getLocalDay(stay) - getLocalDay(currentStay)) : 0;
  });
  return dayOffsets.indexOf(Math.min(...dayOffsets.filter((dayOffset) => dayOffset > 0)));
}

/** Label the current stay with the POI index `poi`, and advance to the next item. */
function setLabel(poi) {
  labels.set(data.items[currentItemIndex].stayIndex, poi);
  isSaved = false;
  if (currentItemIndex < data.items.length - 1) selectItem(currentItemIndex + 1);
  else renderPage();
}

function removeLabel() {
  labels.delete(data.items[currentItemIndex].stayIndex);
  isSaved = !labels.size;
  renderPage();
}

/** Save the labelled stays, and their users' other stays as history, so that the file can be scored on its own. */
function downloadLabels() {
  if (!labels.size) return;
  const userIds = new Set([...labels.keys()].map((stayIndex) => stays[stayIndex].user_id));
  const formatTimestamp = (epochMs) => (epochMs === null ? null : new Date(epochMs).toISOString());
  const entries = [...stays.entries()].filter(([, stay]) => userIds.has(stay.user_id) && stay.lat !== null);
  const lines = entries.map(([stayIndex, stay]) => {
    const { user_id, stay_id, lat, lon, accuracy_m } = stay;
    const arrival = formatTimestamp(stay.arrival_ms);
    const departure = formatTimestamp(stay.departure_ms);
    const poi = labels.get(stayIndex);
    const label = labels.has(stayIndex)
      ? { confirmed_poi_id: data.pois[poi]?.id ?? null, confirmed_no_poi: poi === NO_POI }
      : { confirmed_poi_id: stay.confirmed_poi_id, confirmed_no_poi: stay.confirmed_no_poi };
    const history = !labels.has(stayIndex);
    return JSON.stringify({ user_id, stay_id, lat, lon, arrival, departure, accuracy_m, ...label, history }) + "\n";
  });
  const href = URL.createObjectURL(new Blob(lines, { type: "application/jsonl" }));
  createElement("a", { href, download: "labels.jsonl" }).click();
  isSaved = true;
}

function onKeyDown(event) {
  const activatesControl = event.key === "Enter" && event.target.matches("button, summary");
  if (event.ctrlKey || event.metaKey || event.altKey || activatesControl) return;
  const options = listOptions(data.items[currentItemIndex]);
  const option = event.key === "Enter" ? options[0] : options.find(({ digit }) => String(digit) === event.key);
  const keyHandlers = {
    ArrowRight: () => selectItem(currentItemIndex + 1),
    ArrowLeft: () => selectItem(currentItemIndex - 1),
    u: removeLabel,
    d: downloadLabels,
  };
  const handler = option ? () => setLabel(option.poi) : keyHandlers[event.key];
  if (!handler || (event.repeat && !event.key.startsWith("Arrow"))) return;
  event.preventDefault();
  handler();
}

const itemCountText = `${data.isSample ? "A random sample of " : ""}${formatCount(data.items.length)}`;
getElement("summary").textContent = `${itemCountText} of ${formatCount(data.eligibleCount)} stays, by model ${data.modelVersion}.`
  + (data.hiddenCount ? ` Under redaction, ${formatCount(data.hiddenCount)} more at no named place cannot be shown.` : "");
if (data.items.length) {
  const clickHandlers = {
    "previous-stay": () => selectItem(currentItemIndex - 1),
    "next-stay": () => selectItem(currentItemIndex + 1),
    "previous-day": () => selectItem(findAdjacentDayItem(-1)),
    "next-day": () => selectItem(findAdjacentDayItem(1)),
    "zoom-in": () => setZoom(zoom * ZOOM_STEP),
    "zoom-out": () => setZoom(zoom / ZOOM_STEP),
    "remove-label": removeLabel,
    download: downloadLabels,
  };
  for (const [id, handler] of Object.entries(clickHandlers)) getElement(id).onclick = handler;
  addEventListener("keydown", onKeyDown);
  // Blur a button after a mouse click, so that Enter confirms the prediction and does not press the button again.
  addEventListener("click", (event) => {
    if (event.detail && document.activeElement.matches("button")) document.activeElement.blur();
  });
  addEventListener("beforeunload", (event) => isSaved || event.preventDefault());
  renderPage();
} else {
  document.querySelector("main").hidden = true;
}
