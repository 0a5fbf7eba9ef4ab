// Small charts. Each starts at zero, and is stretched to its box.

const LONGEST_BRIDGE = 10;

/** `series` maps a colour's class to a value for each second. A line bridges a few nulls, and stops at more. */
function lineChart(series, format) {
  const top = Math.max(0, ...Object.values(series).flat());
  const drawn = Object.entries(series).map(([colour, values]) => {
    const runs = [];
    let last = -Infinity;
    values.forEach((value, index) => {
      if (value == null) return;
      if (index - last > LONGEST_BRIDGE) runs.push([]);
      runs.at(-1).push([(100 * index) / (values.length - 1), 100 - (top ? (92 * value) / top : 0)]);
      last = index;
    });
    const paths = runs.map((run) => [`M${run[0]}L${run.join("L")}`, run]);
    const line = paths.map(([path]) => path).join("");
    const area = paths.map(([path, run]) => `${path}V100H${run[0][0]}Z`).join("");
    return svg("g", { class: colour }, svg("path", { class: "area", d: area }), svg("path", { class: "line", d: line }));
  });
  const picture = svg("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": true }, ...drawn);
  return h(".chart", h(".plot", picture), h(".axis", h("span", "1 min ago"), top > 0 && h("span", `peak ${format(top)}`)));
}

/** A column for each power of two, up to the model's largest batch. */
function batchChart(sizes, largest) {
  const bounds = [1];
  while (bounds.at(-1) < Math.max(largest, ...Object.keys(sizes))) bounds.push(2 * bounds.at(-1));
  const most = Math.max(0, ...Object.values(sizes));
  const columns = bounds.map((bound) => h("span", sized("height", sizes[bound] / most, h("i"))));
  const step = Math.ceil(bounds.length / 7);
  const labels = bounds.map((bound, index) => h("span", index % step === 0 && String(bound)));
  return h(".chart.columns", h(".plot", columns), h(".axis", labels));
}

function meter(label, value, share) {
  const bar = h(share >= 0.9 ? ".track.queue" : ".track.accent", sized("width", share, h("i")));
  return h(".meter", h("span", label), h("b", value), bar);
}

/** A request's stages, end to end, against the longest request. */
function stageBar(stages, longest) {
  return h(".stack", Object.entries(stages).map(([stage, seconds]) => sized("width", seconds / longest, h(`i.${stage}`))));
}

function figure(label, value, note, chart) {
  return h(".figure", h(".label", label), h(".value", h("b", value), note), chart);
}
