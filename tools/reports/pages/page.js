"use strict";

function sortBy(heading) {
  const body = heading.closest("table").tBodies[0], column = heading.cellIndex;
  const isNumeric = heading.classList.contains("number"), now = heading.getAttribute("aria-sort");
  const sign = (now ? now === "descending" : !isNumeric) ? 1 : -1;
  for (const other of heading.parentNode.cells) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const words = new Intl.Collator(undefined, { numeric: true });
  const compare = (a, b) => {
    if (!isNumeric) return sign * words.compare(a.textContent, b.textContent);
    const [x, y] = [a.dataset.number, b.dataset.number];
    return (x === undefined) - (y === undefined) || sign * (x - y) || 0; // blanks go last
  };
  const rows = [...body.rows].sort((a, b) => compare(a.cells[column], b.cells[column]));
  for (const row of rows) body.append(row);
}

function shape(parent, tag, attributes, text) {
  const node = document.createElementNS(parent.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  if (text !== undefined) node.textContent = text;
  return parent.appendChild(node);
}

// The copy carries its styles and its legend, so that it stands alone.
function saveSvg(section) {
  const svg = section.querySelector("svg"), copy = svg.cloneNode(true);
  const copies = copy.querySelectorAll("*");
  const kept = "fill fill-opacity stroke stroke-width stroke-dasharray font-size font-family";
  svg.querySelectorAll("*").forEach((node, n) => {
    const style = getComputedStyle(node);
    for (const name of kept.split(" ")) copies[n].setAttribute(name, style.getPropertyValue(name));
  });
  const { width, height } = svg.viewBox.baseVal, { color } = getComputedStyle(section);
  let x = 10, y = height + 16;
  for (const item of section.querySelectorAll(".legend li")) {
    if (x > 10 && x + item.offsetWidth > width) [x, y] = [10, y + 18];
    const fill = getComputedStyle(item.firstChild).backgroundColor;
    const font = { "font-size": 12, "font-family": "sans-serif", fill: color };
    shape(copy, "circle", { cx: x + 4, cy: y - 4, r: 4.5, fill });
    shape(copy, "text", { x: x + 14, y, ...font }, item.textContent);
    x += item.offsetWidth + 18;
  }
  copy.setAttribute("viewBox", `0 0 ${width} ${y + 8}`);
  copy.style.background = getComputedStyle(section).backgroundColor;
  const link = document.createElement("a");
  link.href = "data:image/svg+xml," + encodeURIComponent(new XMLSerializer().serializeToString(copy));
  link.download = section.querySelector("h2").textContent + ".svg";
  link.click();
}

function timeline(section) {
  const data = JSON.parse(section.querySelector("script").textContent);
  const svg = section.querySelector("svg"), readout = section.querySelector("output");
  const edges = data.edge_cycles, total = Math.max(edges.at(-1), 1);
  const LEFT = 56, LANE = 24, GAP = 5, LETTER = 6.8, LEAST_CYCLES = 16;
  const HINT = "Drag to pan; double-click or Ctrl + wheel to zoom";
  let from = 0, span = total, width = 0, dragged = null;
  const x = (cycle) => LEFT + Math.min(Math.max((cycle - from) / span, 0), 1) * width;
  const cycleAt = (event) =>
    from + ((event.clientX - svg.getBoundingClientRect().left - LEFT) / width) * span;

  function time(cycles) {
    const seconds = cycles / data.rate, end = (from + span) / data.rate;
    const [scale, unit] = [[1, "s"], [1e3, "ms"], [1e6, "µs"]].find(([s]) => end * s >= 1) ?? [1e9, "ns"];
    return `${+(seconds * scale).toPrecision(Math.ceil(Math.log10((from + span) / span)) + 3)} ${unit}`;
  }

  function area(top, tone, share) {
    let path = `M${LEFT} ${top + LANE}`;
    for (let n = 0; n + 1 < edges.length && edges[n] < from + span; n++) {
      if (edges[n + 1] <= from) continue;
      path += `V${(top + LANE * (1 - Math.min(share(n), 1))).toFixed(1)}H${x(edges[n + 1]).toFixed(1)}`;
    }
    shape(svg, "path", { class: `area ${tone}`, d: `${path}V${top + LANE}Z` });
  }

  function layers(top, runs) {
    runs.forEach(([name, start, end], n) => {
      const left = x(start), room = x(end) - left, letters = Math.floor((room - 6) / LETTER);
      if (room < 0.2) return;
      const box = { class: `layer ${n % 2 ? "teal" : "blue"}`, x: left, y: top, width: room, height: LANE };
      shape(shape(svg, "rect", box), "title", {}, `${name}: ${(end - start).toLocaleString()} cycles`);
      const shown = name.length <= letters ? name : letters > 5 ? "…" + name.slice(1 - letters) : "";
      const place = { class: "name", x: left + 4, y: top + 16, "pointer-events": "none" };
      if (shown) shape(svg, "text", place, shown);
    });
  }

  function axis(top) {
    const rough = span / data.rate / (width / 110), decade = 10 ** Math.floor(Math.log10(rough));
    const step = [1, 2, 5, 10].find((factor) => factor * decade >= rough) * decade * data.rate;
    for (let n = Math.ceil(from / step); n * step <= from + span; n++) {
      const at = x(n * step), anchor = at > LEFT + width - 30 ? "end" : "middle";
      shape(svg, "path", { class: "grid", d: `M${at} ${top - GAP}v6` });
      shape(svg, "text", { x: at, y: top + 14, "text-anchor": anchor }, time(n * step));
    }
  }

  function draw() {
    svg.replaceChildren();
    width = Math.max(svg.clientWidth - LEFT, 100);
    let y = 0;
    const lane = (label) => {
      shape(svg, "text", { x: 0, y: y + 16 }, label);
      shape(svg, "path", { class: "grid", d: `M${LEFT} ${y + LANE}h${width}` });
      return (y += LANE + GAP) - LANE - GAP;
    };
    for (const job of data.jobs) {
      if (job.name) shape(svg, "text", { class: "name", x: 0, y: (y += 26) - 8 }, job.name);
      layers(lane("layer"), job.layers);
      for (const unit of ["load", "matrix", "vector", "store"]) {
        const top = lane(unit), busy = job.busy[unit];
        area(top, "pale", (n) => busy[n] + job.stalled[unit][n]);
        area(top, "blue", (n) => busy[n]);
      }
      area(lane("DRAM"), "orange", (n) => job.dram_gb_per_s[n] / data.peak);
    }
    axis(y);
    svg.setAttribute("viewBox", `0 0 ${LEFT + width} ${y + 20}`);
    Object.assign(section.dataset, { from, span });
  }

  function show(start, cycles) {
    span = cycles;
    from = Math.min(Math.max(start, 0), total - span);
    draw();
  }

  function zoom(factor, around = from + span / 2) {
    const cycles = Math.min(Math.max(span * factor, LEAST_CYCLES), total);
    show(around - ((around - from) * cycles) / span, cycles);
  }

  function describe(cycle) {
    const n = edges.findLastIndex((edge) => edge <= cycle);
    if (cycle < from || n < 0 || n + 1 >= edges.length) return HINT;
    const doing = data.jobs.map((job) => {
      const [name] = job.layers.find(([, start, end]) => start <= cycle && cycle < end) ?? ["–"];
      return `${name}, arrays ${Math.round(100 * job.busy.matrix[n])}%, ${job.dram_gb_per_s[n]} GB/s`;
    });
    return `${time(cycle)}: ${doing.join("; ")}`;
  }

  for (const button of section.querySelectorAll("[data-zoom]")) {
    button.onclick = () => zoom(+button.dataset.zoom);
  }
  svg.addEventListener("wheel", (event) => {
    if (!event.ctrlKey && !event.metaKey) return; // a plain wheel scrolls the page
    event.preventDefault();
    zoom(2 ** (event.deltaY / 150), cycleAt(event));
  }, { passive: false });
  svg.ondblclick = (event) => zoom(event.shiftKey ? 2 : 0.5, cycleAt(event));
  svg.onpointerdown = (event) => {
    dragged = cycleAt(event);
    svg.setPointerCapture(event.pointerId);
  };
  svg.onlostpointercapture = () => (dragged = null);
  svg.onpointerleave = () => (readout.textContent = HINT);
  svg.onpointermove = (event) => {
    if (dragged !== null) show(from + dragged - cycleAt(event), span);
    readout.textContent = describe(cycleAt(event));
  };
  addEventListener("resize", draw);
  readout.textContent = HINT;
  draw();
}

document.getElementById("theme").onclick = () => {
  const style = document.documentElement.style;
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  style.colorScheme = (style.colorScheme || system) === "dark" ? "light" : "dark";
};
for (const heading of document.querySelectorAll(".sortable th")) heading.onclick = () => sortBy(heading);
for (const button of document.querySelectorAll("[data-save]")) {
  button.onclick = () => saveSvg(button.closest("section"));
}
document.querySelectorAll(".timeline-part").forEach(timeline);
