// What a check of the draft has found.

import { type Child, h } from "../dom";
import { bytes, capital, count, counted } from "../format";
import type { Findings, MemoryPlan } from "../types";
import { button, facts, notice, table } from "../widgets";
import type { Draft } from "./draft";

const SHARES = [
  "frozen_weights",
  "trained_weights",
  "gradients",
  "optimizer",
  "activations",
  "workspace",
];

function badRows(findings: Findings, draft: Draft): Child {
  if (findings.bad_row_count === 0) return findings.refusal && notice("fault", findings.refusal);
  const isSkipped = draft.text("skip_invalid_rows") === "true";
  const rows = counted(findings.bad_row_count, "bad row");
  return [
    isSkipped && findings.refusal && notice("fault", findings.refusal),
    isSkipped
      ? notice("warning", `${rows} will be skipped.`)
      : notice(
          "fault",
          h("span", {}, `${rows}. Correct the file, or train on the rest.`),
          button("Skip bad rows", () => draft.set("skip_invalid_rows", "true"), { class: "small" }),
        ),
    table(findings.bad_rows.slice(0, 50), [
      {
        title: "Where",
        cell: ({ file, unit, first, last }) =>
          `${file}, ${unit} ${first}${last > first ? ` to ${last}` : ""}`,
      },
      { title: "Why", style: "text", cell: (row) => row.reason },
    ]),
  ];
}

const examples = (findings: Findings): Child =>
  findings.shown.length > 0 && [
    h("h3", {}, "What is ", h("mark", {}, "learnt")),
    findings.shown.map((example) => [
      h(
        "small",
        {},
        `${example.place}: ${count(example.learnt_tokens)} of ${counted(example.tokens, "token")}`,
      ),
      example.sequences.map((pieces) =>
        h(
          "pre",
          { class: "example" },
          pieces.map(({ text, learnt }) => (learnt ? h("mark", {}, text) : text)),
        ),
      ),
    ]),
  ];

function memoryPlan(plans: [string, MemoryPlan][]): Child {
  if (plans.length === 0) return null;
  const columns = plans.map(([device, plan]) => ({
    title: `${device === "cpu" ? "CPU" : "GPU"} of ${bytes(plan.device_bytes ?? 0)}`,
    style: "number",
    cell: (share: string) => bytes(plan[`${share}_bytes`] ?? 0),
  }));
  return [
    h("h3", {}, "Memory plan"),
    table(
      [...SHARES, "peak", "smallest_device"],
      [{ title: "For", cell: (share) => capital(share.replace("_", " ")) }, ...columns],
    ),
    plans.map(([, plan]) => plan.obstacle && notice("warning", capital(plan.obstacle))),
  ];
}

export function describeFindings(findings: Findings, warnings: string[], draft: Draft): Child {
  const rows = findings.parts[0];
  return [
    badRows(findings, draft),
    warnings.map((text) => notice("warning", capital(text))),
    rows &&
      facts([
        ["Rows", count(rows.rows)],
        ["Tokens", count(rows.tokens)],
        ["Learnt", count(rows.learnt_tokens)],
        ["Steps", findings.total_steps ? count(findings.total_steps) : "–"],
      ]),
    examples(findings),
    memoryPlan(Object.entries(findings.memory)),
    findings.notes.map((note) => h("p", { class: "quiet" }, capital(note))),
  ];
}
