import { call, getJob } from "../api";
import { liveCharts } from "../charts";
import { type Child, h, show } from "../dom";
import { figure, idOf, settingOf, titleOf } from "../format";
import { poll, type Screen } from "../screen";
import type { Job, Key } from "../types";
import { card, empty, heading, linkButton, stateOf, stepsOf, table } from "../widgets";

/** In the colour that the server gives the job's curves. */
function keyed(job: Job, jobs: Job[]): Child {
  const index = jobs.indexOf(job);
  return [
    h("span", { class: `key colour${index % 6}${index >= 6 ? " dashed" : ""}` }),
    h("a", { href: `#/jobs/${idOf(job)}` }, titleOf(job)),
  ];
}

function differences(jobs: Job[], keys: Key[]): Child {
  const valueOf = (job: Job, key: Key): string => {
    const text = settingOf(job, key.name) || key.default;
    return key.type === "double" && text ? String(Number(text)) : text || "–";
  };
  const differing = keys.filter(
    (key) => key.name !== "run_name" && new Set(jobs.map((job) => valueOf(job, key))).size > 1,
  );
  if (differing.length === 0) return h("p", { class: "quiet" }, "They have the same settings.");
  return table(differing, [
    { title: "Key", style: "code", cell: (key) => key.name },
    ...jobs.map((job) => ({
      title: keyed(job, jobs),
      style: "code",
      cell: (key: Key) => valueOf(job, key),
    })),
  ]);
}

export async function compareScreen(screen: Screen): Promise<void> {
  screen.setTitle("Compare");
  const names = screen.query.get("jobs")?.split(",").filter(Boolean) ?? [];
  if (names.length === 0) {
    show(
      screen.root,
      empty("Nothing to compare", "Tick some jobs in the list.", linkButton("All jobs", "#/jobs")),
    );
    return;
  }
  const keys = await call<Key[]>("api/keys");
  let jobs = await Promise.all(names.map(getJob));
  const overview = h("div", { class: "card flush" });
  poll(screen, async () => {
    jobs = await Promise.all(jobs.map((job) => getJob(idOf(job))));
    show(
      overview,
      table(jobs, [
        { title: "Job", style: "name", cell: (job) => keyed(job, jobs) },
        { title: "State", style: "wide", cell: stateOf },
        { title: "Steps", style: "wide", cell: stepsOf },
        { title: "Loss", style: "number", cell: (job) => figure(job.metrics.loss) },
        { title: "Eval loss", style: "number", cell: (job) => figure(job.metrics.eval_loss) },
      ]),
    );
  });
  show(
    screen.root,
    heading(`Comparing ${jobs.length} jobs`),
    overview,
    card("Settings that differ", differences(jobs, keys)),
    liveCharts(screen, jobs.map(idOf), () =>
      JSON.stringify(jobs.map((job) => [job.state, job.step, job.metrics])),
    ),
  );
}
