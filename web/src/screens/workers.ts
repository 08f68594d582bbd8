import { call, listAll } from "../api";
import { type Child, h, show } from "../dom";
import { bytes, idOf, moment, textOf } from "../format";
import { isAdmin, poll, type Screen } from "../screen";
import type { Job, Worker } from "../types";
import { button, card, empty, heading, loading, pill, stateOf, table } from "../widgets";
import { jobColumn } from "./jobs";

const MOST_WAITING = 100;

function devicesOf(worker: Worker): Child {
  return worker.devices.map((device) => {
    const use = worker.gpus.find((gpu) => gpu.device === device.id)?.utilization;
    const details = [
      device.description,
      bytes(device.memory_bytes),
      use !== undefined && `${Math.round(100 * use)}% busy`,
    ];
    return h(
      "div",
      {},
      device.id,
      " ",
      h("span", { class: "quiet" }, details.filter(Boolean).join(" · ")),
    );
  });
}

function workerTable(workers: Worker[], onDrained: false | (() => void)): Child {
  if (workers.length === 0)
    return empty("No worker is connected", [
      "Start one with ",
      h("code", {}, "hone-worker --server HOST:PORT"),
      ".",
    ]);
  const drain = (worker: Worker): Child => {
    const label = worker.draining ? "Restore" : "Drain";
    const act = async (): Promise<void> => {
      await call("api/DrainWorker", { name: worker.name, undo: worker.draining });
      if (onDrained) onDrained();
    };
    return button(label, act, { class: "small", "aria-label": `${label} ${idOf(worker)}` });
  };
  return table(workers, [
    {
      title: "Worker",
      style: "name",
      cell: (worker) => [h("strong", {}, idOf(worker)), h("small", {}, worker.labels.join(", "))],
    },
    {
      title: "State",
      cell: (worker) =>
        worker.draining
          ? pill("Draining", "paused")
          : worker.jobs.length > 0
            ? pill("Working", "running")
            : pill("Ready", "succeeded"),
    },
    { title: "Devices", style: "wide", cell: devicesOf },
    {
      title: "Jobs",
      cell: (worker) =>
        worker.jobs.length > 0
          ? worker.jobs.map((job) => [
              h("a", { href: `#/jobs/${idOf(job)}` }, `#${idOf(job)}`),
              " ",
            ])
          : "–",
    },
    {
      title: "Free disk",
      style: "number wide",
      cell: (worker) => (worker.disk_free_bytes > 0 ? bytes(worker.disk_free_bytes) : "–"),
    },
    onDrained && { title: h("span", { class: "unseen" }, "Drain"), style: "number", cell: drain },
  ]);
}

function queueTable(jobs: Job[], hasMore: boolean): Child {
  if (jobs.length === 0) return h("p", { class: "quiet" }, "No job waits.");
  const priorityOf = (job: Job): number => Number(textOf(job.spec.priority));
  return [
    table(
      jobs.toReversed().toSorted((one, other) => priorityOf(other) - priorityOf(one)),
      [
        jobColumn,
        { title: "State", cell: stateOf },
        { title: "Priority", style: "number wide", cell: (job) => String(priorityOf(job)) },
        {
          title: "Waits because",
          style: "text wide",
          cell: (job) => job.obstacle || "its turn has not come",
        },
        { title: "Created", style: "quiet wide", cell: (job) => moment(job.create_time) },
      ],
    ),
    hasMore &&
      h(
        "p",
        { class: "quiet" },
        `These are the newest ${MOST_WAITING}. `,
        h("a", { href: "#/jobs?state=queued&kind=all" }, "See all that are queued"),
      ),
  ];
}

export function workersScreen(screen: Screen): void {
  const [workers, queue] = [h("div", { class: "card flush" }, loading()), h("div", {}, loading())];
  const refresh: () => void = poll(screen, async () => {
    const [all, waiting] = await Promise.all([
      listAll<Worker>("ListWorkers", "workers"),
      call<{ jobs: Job[]; next_page_token: string }>("api/ListJobs", {
        states: ["PREPARING", "QUEUED"],
        page_size: MOST_WAITING,
      }),
    ]);
    show(workers, workerTable(all, isAdmin(screen.caller) && refresh));
    show(queue, queueTable(waiting.jobs, waiting.next_page_token !== ""));
  });
  screen.setTitle("Workers");
  show(screen.root, heading("Workers"), workers, card("Queue", queue));
}
