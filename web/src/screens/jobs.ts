import { call } from "../api";
import { type Child, h, show } from "../dom";
import { capital, figure, idOf, kindOf, modelOf, moment, titleOf } from "../format";
import { mayChange, poll, remember, type Screen } from "../screen";
import type { Job } from "../types";
import {
  button,
  type Column,
  empty,
  heading,
  linkButton,
  loading,
  select,
  stateOf,
  stepsOf,
  table,
} from "../widgets";

const STATES = ["preparing", "queued", "running", "paused", "succeeded", "failed", "cancelled"];
const KINDS: [string, string][] = [
  ["", "Training"],
  ["export", "Exports"],
  ["generate", "Generations"],
  ["chat", "Chats"],
  ["check", "Checks"],
  ["all", "All kinds"],
];
const MOST_COMPARED = 12;

export const jobColumn: Column<Job> = {
  title: "Job",
  style: "name",
  cell: (job) => [
    h("a", { href: `#/jobs/${idOf(job)}` }, titleOf(job)),
    h("small", {}, [`#${idOf(job)}`, kindOf(job), modelOf(job)].join(" · ")),
  ],
};

function filterBar(screen: Screen, change: (name: string, value: string) => void): HTMLElement {
  const search = (name: string, label: string): HTMLElement => {
    const input: HTMLInputElement = h("input", {
      type: "search",
      class: name,
      "aria-label": label,
      placeholder: label,
      value: screen.query.get(name) ?? "",
      oninput: () => change(name, input.value.trim()),
    });
    return input;
  };
  const choice = (name: string, options: [string, string][]): HTMLElement => {
    const control = select(options, screen.query.get(name) ?? "", (value) => change(name, value));
    control.ariaLabel = capital(name);
    return control;
  };
  return h(
    "div",
    { class: "filters", role: "search" },
    search("search", "Search by name or model"),
    choice("state", [
      ["", "Any state"],
      ...STATES.map((state): [string, string] => [state, capital(state)]),
    ]),
    choice("kind", KINDS),
    ["ADMIN", "VIEWER"].includes(screen.caller.role) && search("owner", "Owner"),
  );
}

function listJobs(query: URLSearchParams): Promise<{ jobs: Job[]; next_page_token: string }> {
  const kind = query.get("kind") ?? "train";
  return call("api/ListJobs", {
    page_size: 50,
    page_token: query.get("page") ?? "",
    search: query.get("search") ?? "",
    owner: query.get("owner") ?? "",
    states: query.getAll("state").map((state) => state.toUpperCase()),
    kind: kind === "all" ? undefined : kind.toUpperCase(),
  });
}

function noJobs(screen: Screen): HTMLElement {
  if (screen.query.size > 0)
    return empty("No job matches", "Try another search, or fewer filters.");
  return empty(
    "No jobs yet",
    ["Start one here, with ", h("code", {}, "hone submit"), ", or through OpenAI's API."],
    mayChange(screen.caller) && linkButton("Tune a model", "#/new", "primary"),
  );
}

export function jobsScreen(screen: Screen): void {
  const { query } = screen;
  const chosen = new Set<string>();
  const list = h("div", { class: "card flush" }, loading());
  const pages = h("div", { class: "actions pages" });
  const compare = button(
    "Compare",
    () => (location.hash = `#/compare?jobs=${[...chosen].join(",")}`),
    { disabled: "", title: `Tick 2 to ${MOST_COMPARED} jobs` },
  );

  const checkbox = (job: Job): Child => {
    const onchange = (): void => {
      if (!chosen.delete(idOf(job))) chosen.add(idOf(job));
      compare.disabled = chosen.size < 2 || chosen.size > MOST_COMPARED;
      compare.textContent = chosen.size > 0 ? `Compare ${chosen.size}` : "Compare";
    };
    return h("input", {
      type: "checkbox",
      "aria-label": `Compare job ${idOf(job)}`,
      checked: chosen.has(idOf(job)),
      onchange,
    });
  };
  const pageLink = (label: string, token: string): Child => {
    const other = new URLSearchParams(query);
    other.delete("page");
    if (token) other.set("page", token);
    return linkButton(label, `#/jobs?${other.toString()}`);
  };
  const refresh = poll(screen, async () => {
    const { jobs, next_page_token } = await listJobs(query);
    show(
      list,
      jobs.length === 0
        ? noJobs(screen)
        : table(jobs, [
            { title: h("span", { class: "unseen" }, "Compare"), style: "tick", cell: checkbox },
            jobColumn,
            { title: "State", cell: stateOf },
            { title: "Steps", style: "wide", cell: stepsOf },
            { title: "Loss", style: "number wide", cell: (job) => figure(job.metrics.loss) },
            {
              title: "Eval loss",
              style: "number wide",
              cell: (job) => figure(job.metrics.eval_loss),
            },
            jobs.some((job) => job.owner) && {
              title: "Owner",
              style: "wide",
              cell: (job) => job.owner,
            },
            { title: "Created", style: "quiet wide", cell: (job) => moment(job.create_time) },
          ]),
    );
    show(
      pages,
      query.has("page") && pageLink("Newest", ""),
      next_page_token && pageLink("Older", next_page_token),
    );
  });

  const change = (name: string, value: string): void => {
    query.delete("page");
    if (value) query.set(name, value);
    else query.delete(name);
    remember(query);
    refresh();
  };
  screen.setTitle("Jobs");
  show(
    screen.root,
    heading("Jobs", compare, mayChange(screen.caller) && linkButton("New job", "#/new", "primary")),
    filterBar(screen, change),
    list,
    pages,
  );
}
