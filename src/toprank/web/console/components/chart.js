import { h, setChildren } from "../../shared/dom.js";

/** Returns { element, update }. The caption describes the bar selected by pointer or arrow keys. */
export function createBarChart(label) {
  let data = { bars: [], summary: "" };
  let selectedIndex = null;
  const [caption, axis] = [h("figcaption", { "aria-live": "off" }), h("div.axis")];
  const plot = h("div.bars", { role: "img", "aria-label": label, tabindex: 0, onkeydown });
  for (const type of ["pointerleave", "blur"]) plot.addEventListener(type, () => selectBar(null));

  function selectBar(index) {
    selectedIndex = index;
    caption.ariaLive = plot.matches(":focus") ? "polite" : "off";
    caption.textContent = data.bars[index]?.text ?? data.summary;
    [...plot.children].forEach((column, columnIndex) =>
      column.classList.toggle("selected", columnIndex === index),
    );
  }

  function onkeydown({ key }) {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[key];
    if (step) selectBar(Math.min(Math.max((selectedIndex ?? -1) + step, 0), data.bars.length - 1));
  }

  /** Each bar is { value, text }, and `axisLabels` label the two ends of the axis. */
  function update({ bars, summary, axisLabels }) {
    data = { bars, summary };
    const maxValue = Math.max(...bars.map(({ value }) => value));
    const columns = bars.map(({ value }, index) => {
      const bar = h("span");
      // The minimum height keeps a single outlier visible, which may be a cheater's score.
      bar.style.height = value ? `max(2px, ${(100 * value) / maxValue}%)` : 0;
      return h("div", { onpointerenter: () => selectBar(index) }, bar);
    });
    setChildren(plot, columns);
    setChildren(
      axis,
      axisLabels.map((text) => h("span", text)),
    );
    selectBar(selectedIndex);
  }

  return { element: h("figure", caption, plot, axis), update };
}
