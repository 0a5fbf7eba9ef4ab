// Measures what a reader gets from the page. Each measure returns what falls short.
() => {
  const all = [...document.body.querySelectorAll("*")].filter((element) => element.checkVisibility());
  const texts = all.flatMap((element) =>
    [...element.childNodes].filter((node) => node instanceof Text && node.data.trim()).map((node) => [element, node]),
  );
  const lineage = (element) => (element ? [element, ...lineage(element.parentElement)] : []);

  // Red, green, blue and alpha, each from 0 to 1.
  function parse(colour) {
    if (!/^(rgb|color\(srgb )/.test(colour)) throw new Error(`cannot read ${colour}`);
    const [red, green, blue, alpha = 1] = colour.match(/[\d.]+/g).map(Number);
    return [...[red, green, blue].map((part) => (colour.startsWith("rgb") ? part / 255 : part)), alpha];
  }
  function over(top, below) {
    const alpha = top[3] + below[3] * (1 - top[3]);
    return [...[0, 1, 2].map((at) => (top[at] * top[3] + below[at] * below[3] * (1 - top[3])) / (alpha || 1)), alpha];
  }
  // What reaches the screen of a colour that is painted in an element.
  const painted = (colour, element) =>
    lineage(element).map((one) => getComputedStyle(one)).reduce((top, style) => {
      const [red, green, blue, alpha] = over(top, parse(style.backgroundColor));
      return [red, green, blue, alpha * style.opacity];
    }, parse(colour));
  // As WCAG 2 defines them.
  function luminance(colour) {
    const [red, green, blue] = colour.map((part) => (part <= 0.04045 ? part / 12.92 : ((part + 0.055) / 1.055) ** 2.4));
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue;
  }
  function contrast(element, pseudo) {
    const style = getComputedStyle(element, pseudo);
    const behind = painted(pseudo ? style.backgroundColor : "rgba(0, 0, 0, 0)", element);
    const ink = pseudo ? over(parse(style.color), behind) : painted(style.color, element);
    const [dark, light] = [ink, behind].map(luminance).sort((a, b) => a - b);
    return (light + 0.05) / (dark + 0.05);
  }

  function isCutOff(element, node) {
    const range = document.createRange();
    range.selectNode(node);
    const { left, right } = range.getBoundingClientRect();
    // It must lie in its own box, and that box in each one around it.
    const boxes = lineage(element).filter((one) => getComputedStyle(one).display !== "inline").map((one) => one.getBoundingClientRect());
    return boxes.some((box) => left < box.left - 1 || right > box.right + 1);
  }

  const filter = document.querySelector("input");
  const isColoured = (colour) => colour.startsWith("none") ? false : Math.max(...parse(colour).slice(0, 3)) - Math.min(...parse(colour).slice(0, 3)) > 0.1;
  return {
    texts: texts.length,
    faint: [
      ...texts.flatMap(([element, node]) => [[node.data, contrast(element)], [`selected ${node.data}`, contrast(element, "::selection")]]),
      ["the filter", contrast(filter)],
      ["its placeholder", contrast(filter, "::placeholder")],
    ].filter(([, ratio]) => !(ratio >= 4.5)),
    cutOff: texts.filter(([element, node]) => isCutOff(element, node)).map(([, node]) => node.data),
    overflow: document.documentElement.scrollWidth - document.documentElement.clientWidth,
    onlyOnHover: [...document.body.querySelectorAll("[title], title")].map((element) => element.outerHTML),
    smallTargets: all.filter((one) => one.matches("summary, button, input, a") && one.getBoundingClientRect().height < 24).map((one) => one.outerHTML),
    coloured: all.filter((element) => element.closest("main")).filter((element) => {
      const { color, backgroundColor, fill, stroke } = getComputedStyle(element);
      return [color, backgroundColor, fill, stroke].some(isColoured);
    }).length,
  };
}
