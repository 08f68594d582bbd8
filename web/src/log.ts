import { call } from "./api";
import { h, show } from "./dom";
import { poll, type Screen } from "./screen";
import type { LogLine } from "./types";
import { button, card, loading } from "./widgets";

const PAGE = 200;

/** It holds one page of the log at a time, and follows the end while it shows the last. */
export function liveLog(screen: Screen, id: string): HTMLElement {
  const lines = h(
    "div",
    { class: "log", tabindex: 0, role: "region", "aria-label": "Log" },
    loading(),
  );
  const controls = h("div", { class: "actions" });
  // The page ends before this event. Unset, it is the latest.
  let end: number | undefined;
  let first = 1;
  let isTurned = true;

  const turn = (label: string, target: () => number | undefined): HTMLElement => {
    const act = (): void => {
      end = target();
      isTurned = true;
      refresh();
    };
    return button(label, act, { class: "small" });
  };
  const refresh = poll(screen, async () => {
    const page = await call<{ lines: LogLine[] }>(
      `api/jobs/${id}/log${end ? `?before=${end}` : ""}`,
    );
    // Someone who has scrolled up is reading, and the lines must not move.
    if (!isTurned && lines.scrollHeight - lines.scrollTop - lines.clientHeight > 24) return;
    isTurned = false;
    first = page.lines[0]?.sequence ?? 1;
    show(
      lines,
      page.lines.map((line) =>
        h(
          "div",
          { class: line.is_fault && "fault" },
          h("time", {}, new Date(line.time).toLocaleTimeString("en-GB")),
          h("span", {}, line.text),
        ),
      ),
    );
    lines.scrollTop = lines.scrollHeight;
    show(
      controls,
      first > 1 && [turn("Start", () => 1 + PAGE), turn("Earlier", () => first)],
      end !== undefined && [
        turn("Later", () => (end ?? 0) + PAGE),
        turn("Latest", () => undefined),
      ],
    );
  });
  return card(["Log", controls], lines);
}
