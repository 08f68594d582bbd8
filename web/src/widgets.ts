import { type Child, h } from "./dom";
import { capital, count } from "./format";
import type { Job } from "./types";

export const messageOf = (error: unknown): string =>
  capital(error instanceof Error ? error.message : String(error));

export const heading = (title: Child, ...actions: Child[]): HTMLElement =>
  h("header", { class: "heading" }, h("h1", {}, title), h("div", { class: "actions" }, actions));

export const card = (title: Child, ...content: Child[]): HTMLElement =>
  h("section", { class: "card" }, h("h2", {}, title), content);

export const empty = (title: string, ...advice: Child[]): HTMLElement =>
  h(
    "div",
    { class: "empty" },
    h("strong", {}, title),
    advice.map((line) => h("p", {}, line)),
  );

export const loading = (text = "Loading…"): HTMLElement =>
  h("p", { class: "loading", role: "status" }, text);

export const notice = (tone: "fault" | "warning" | "info", ...content: Child[]): HTMLElement =>
  h("div", { class: `notice ${tone}`, role: tone === "fault" ? "alert" : "status" }, content);

export function toast(text: string): void {
  const note = h("div", { class: "toast", role: "alert" }, text);
  document.body.append(note);
  setTimeout(() => note.remove(), 6000);
}

/** A second click does nothing until the first is done, and a failure is shown. */
export function button(
  label: string,
  action: () => unknown,
  attributes: Record<string, string> = {},
): HTMLButtonElement {
  let isBusy = false;
  const onclick = async (): Promise<void> => {
    if (isBusy) return;
    isBusy = true;
    try {
      await action();
    } catch (error) {
      toast(messageOf(error));
    }
    isBusy = false;
  };
  return h("button", { type: "button", onclick, ...attributes }, label);
}

export const linkButton = (label: string, href: string, style = ""): HTMLElement =>
  h("a", { class: `button ${style}`, href }, label);

/** Text to copy. One click selects it all, also where the browser offers no clipboard. */
export function copyable(text: string): HTMLElement {
  const copy = async (): Promise<void> => {
    await navigator.clipboard.writeText(text);
    toast("Copied.");
  };
  return h(
    "div",
    { class: "copyable" },
    h("pre", {}, text),
    isSecureContext && button("Copy", copy, { class: "small" }),
  );
}

export function confirmed(question: string, action: string): Promise<boolean> {
  const dialog: HTMLDialogElement = h(
    "dialog",
    { "aria-label": action },
    h("p", {}, question),
    h(
      "div",
      { class: "actions" },
      button("Back", () => dialog.close()),
      button(action, () => dialog.close("yes"), { class: "danger" }),
    ),
  );
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      dialog.remove();
      resolve(dialog.returnValue === "yes");
    };
  });
}

export const field = (label: string, control: HTMLElement, ...help: Child[]): HTMLElement =>
  h(
    "div",
    { class: "field" },
    h("label", {}, h("span", {}, label), control),
    help.length > 0 && h("small", {}, help),
  );

export function select(
  options: [string, string][],
  chosen: string,
  onChange: (value: string) => void,
): HTMLSelectElement {
  const control: HTMLSelectElement = h(
    "select",
    { onchange: () => onChange(control.value) },
    options.map(([value, label]) => h("option", { value, selected: value === chosen }, label)),
  );
  return control;
}

export interface Column<Row> {
  title: Child;
  cell: (row: Row) => Child;
  /** `number` aligns it to the right, and `wide` hides it on a phone. */
  style?: string;
}

export function table<Row>(rows: Row[], columns: (Column<Row> | false)[]): HTMLElement {
  const shown = columns.filter((column) => column !== false);
  const titles = shown.map(({ title, style }) => h("th", { class: style, scope: "col" }, title));
  const lines = rows.map((row) =>
    h(
      "tr",
      {},
      shown.map(({ cell, style }) => h("td", { class: style }, cell(row))),
    ),
  );
  return h(
    "div",
    { class: "table" },
    h("table", {}, h("thead", {}, h("tr", {}, titles)), h("tbody", {}, lines)),
  );
}

export const pill = (label: string, tone: string): HTMLElement =>
  h("span", { class: `pill ${tone}` }, label);

export function stateOf(job: Job): HTMLElement {
  const label = job.stopping === "PAUSED" ? "pausing" : job.state.toLowerCase();
  return pill(capital(label), job.state.toLowerCase());
}

export function stepsOf(job: Job): Child {
  const total = job.summary?.total_steps;
  if (!total) return "–";
  return h(
    "div",
    { class: `steps ${job.state.toLowerCase()}` },
    `${count(job.step)} / ${count(total)}`,
    h("progress", { value: job.step, max: total, "aria-label": "Steps done" }),
  );
}

export const facts = (entries: [string, Child][]): HTMLElement =>
  h(
    "dl",
    { class: "facts" },
    entries.map(([name, value]) => h("div", {}, h("dt", {}, name), h("dd", {}, value))),
  );
