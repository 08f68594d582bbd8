// The server draws the charts. This keeps them current, and reads their values out under the pointer.

import { getCharts } from "./api";
import { h, show } from "./dom";
import { poll, type Screen } from "./screen";
import { empty, loading } from "./widgets";

function readOut(figure: Element, pointerX: number): void {
  const svg = figure.querySelector("svg");
  if (!svg) return;
  const x = new DOMPoint(pointerX, 0).matrixTransform(svg.getScreenCTM()?.inverse()).x;
  const distance = (dot: SVGCircleElement): number => Math.abs(dot.cx.baseVal.value - x);
  const lines = [...svg.querySelectorAll(".curve")].map((curve) => {
    const nearest = [...curve.querySelectorAll("circle")].reduce((best, dot) =>
      distance(dot) < distance(best) ? dot : best,
    );
    nearest.classList.add("pointed");
    const key = h("span", { class: curve.classList.value.replace("curve", "key") });
    return h("div", {}, key, nearest.textContent.replace(/^.*\n/, ""));
  });
  figure.append(h("div", { class: "readout" }, lines));
}

/** `version` tells what the jobs have done so far; nothing is fetched while it stays the same. */
export function liveCharts(screen: Screen, ids: string[], version: () => string): HTMLElement {
  const charts = h("div", { class: "charts" }, loading());
  const progress = h("div");
  let drawn: string | undefined;
  let pointer: PointerEvent | undefined;
  const point = (event?: PointerEvent): void => {
    pointer = event;
    charts.querySelector(".readout")?.remove();
    for (const dot of charts.querySelectorAll(".pointed")) dot.classList.remove("pointed");
    const figure =
      event && document.elementFromPoint(event.clientX, event.clientY)?.closest("figure");
    if (figure) readOut(figure, event.clientX);
  };
  charts.onpointermove = point;
  charts.onpointerleave = () => point();

  poll(screen, async () => {
    const wanted = version();
    if (wanted === drawn) return 250;
    const { figures, partial } = await getCharts(ids);
    drawn = partial ? undefined : wanted;
    show(progress, partial && loading("Reading the log…"));
    show(
      charts,
      figures.length > 0
        ? figures
        : h(
            "div",
            { class: "card" },
            empty("No curves yet", "They begin with the first logged step."),
          ),
    );
    point(pointer);
    return partial ? 0 : 1000;
  });
  return h("div", {}, progress, charts);
}
