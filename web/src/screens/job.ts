import { call, type Download, getJob, linkTo, listAll } from "../api";
import { liveCharts } from "../charts";
import { type Child, h, show } from "../dom";
import {
  bytes,
  capital,
  count,
  duration,
  figure,
  idOf,
  kindOf,
  moment,
  settingOf,
  sizeOf,
  textOf,
  titleOf,
} from "../format";
import { liveLog } from "../log";
import { isAdmin, mayChange, poll, type Screen } from "../screen";
import type { Checkpoint, Job, StoredFile } from "../types";
import {
  button,
  card,
  confirmed,
  facts,
  heading,
  linkButton,
  notice,
  pill,
  stateOf,
  stepsOf,
  table,
} from "../widgets";

const isLive = (job: Job): boolean => ["PREPARING", "QUEUED", "RUNNING"].includes(job.state);

function downloadButton(
  label: string,
  wanted: Download,
  attributes: Record<string, string>,
): HTMLElement {
  return button(
    label,
    async () => h("a", { href: await linkTo(wanted), download: true }).click(),
    attributes,
  );
}

function actionsOf(job: Job, isOwn: boolean, refresh: () => void): Child {
  const id = idOf(job);
  const act = async (rpc: string): Promise<void> => {
    await call(`api/${rpc}`, { name: job.name });
    refresh();
  };
  const cancel = async (): Promise<void> => {
    if (
      await confirmed(
        `Cancel job ${id}? It keeps its checkpoints, and can be resumed from the last.`,
        "Cancel job",
      )
    )
      await act("CancelJob");
  };
  const remove = async (): Promise<void> => {
    if (
      !(await confirmed(
        `Delete job ${id} with its log, its checkpoints and its result? This cannot be undone.`,
        "Delete job",
      ))
    )
      return;
    await call("api/DeleteJob", { name: job.name });
    location.hash = "#/jobs";
  };
  const isPausing = job.stopping === "PAUSED";
  const isDone = job.state === "SUCCEEDED";
  const trains = job.kind === "TRAIN";
  const changes = [
    isLive(job) && !isPausing && job.kind !== "CHAT" && button("Pause", () => act("PauseJob")),
    (isPausing || (!isLive(job) && !isDone)) &&
      button("Resume", () => act("ResumeJob"), { class: "primary" }),
    trains && linkButton("Clone", `#/new?clone=${id}`),
    (isLive(job) || job.state === "PAUSED") && button("Cancel", cancel),
    !isLive(job) && button("Delete", remove),
  ];
  return [
    isOwn && changes,
    isDone && downloadButton("Download", { job: Number(id) }, {}),
    isDone &&
      trains &&
      !["classify", "reward"].includes(kindOf(job)) &&
      linkButton("Try it", `#/playground?job=${id}`, "primary"),
  ];
}

function timeOf(job: Job): [string, Child] {
  if (job.state === "RUNNING" && job.progress && job.summary)
    return [
      "Time left",
      duration((job.summary.total_steps - job.step) * job.progress.seconds_per_step),
    ];
  if (!job.start_time || !job.end_time) return ["Time left", "–"];
  return ["Took", duration((Date.parse(job.end_time) - Date.parse(job.start_time)) / 1000)];
}

function overviewOf(job: Job): Child {
  const about = [
    `#${idOf(job)}`,
    kindOf(job),
    textOf(job.spec.model_name_or_path),
    job.owner,
    job.readers.length > 0 && `shared with ${job.readers.join(", ")}`,
    moment(job.create_time),
  ];
  const origin = job.lineage[0]?.reference;
  return [
    h(
      "p",
      { class: "about" },
      about.filter(Boolean).join(" · "),
      origin && [
        " · from ",
        h("a", { href: `#/jobs/${origin.replace(/^job:|@.*/g, "")}` }, origin),
      ],
    ),
    job.state === "FAILED" && notice("fault", job.state_reason),
    job.waiting_reason &&
      notice(job.obstacle ? "warning" : "info", `Waiting: ${job.waiting_reason}`),
    job.kind === "TRAIN" &&
      facts([
        ["Steps", stepsOf(job)],
        timeOf(job),
        ["Loss", figure(job.metrics.loss)],
        ["Eval loss", figure(job.metrics.eval_loss)],
        ["Tokens logged", job.progress ? count(job.progress.tokens) : "–"],
      ]),
  ];
}

function checkpointsOf(job: Job, checkpoints: Checkpoint[], mayDownload: boolean): Child {
  if (checkpoints.length === 0) return h("p", { class: "quiet" }, "None is kept.");
  const best = checkpoints.at(-1)?.best_step;
  return table(checkpoints.toReversed(), [
    {
      title: "Step",
      cell: ({ step, interim }) => [
        count(step),
        " ",
        step === best && pill("Best", "succeeded"),
        interim && pill("Interim", ""),
      ],
    },
    { title: "Loss", style: "number", cell: ({ metrics }) => figure(metrics.loss) },
    { title: "Eval loss", style: "number wide", cell: ({ metrics }) => figure(metrics.eval_loss) },
    { title: "Size", style: "number", cell: ({ files }) => sizeOf(files) },
    mayDownload && {
      title: h("span", { class: "unseen" }, "Download"),
      style: "number",
      cell: ({ step }) =>
        downloadButton(
          "Download",
          { job: Number(idOf(job)), step },
          { class: "small", "aria-label": `Download checkpoint ${step}` },
        ),
    },
  ]);
}

function resultOf(job: Job, mayDownload: boolean): Child {
  if (job.result.length === 0)
    return h("p", { class: "quiet" }, "There is one once the job has succeeded.");
  return table<StoredFile>(job.result, [
    { title: "File", style: "code", cell: (file) => file.path },
    { title: "Size", style: "number", cell: (file) => bytes(file.size_bytes) },
    mayDownload && {
      title: h("span", { class: "unseen" }, "Download"),
      style: "number",
      cell: ({ path }) =>
        downloadButton(
          "Download",
          { job: Number(idOf(job)), path },
          { class: "small", "aria-label": `Download ${path}` },
        ),
    },
  ]);
}

const settingsOf = (job: Job): Child =>
  table(
    Object.keys(job.spec).filter((key) => settingOf(job, key)),
    [
      { title: "Key", style: "code", cell: (key) => key },
      { title: "Value", style: "code", cell: (key) => settingOf(job, key) },
    ],
  );

export async function jobScreen(screen: Screen): Promise<void> {
  let job = await getJob(screen.id);
  const id = idOf(job);
  const mayAct = mayChange(screen.caller);
  const [top, overview, checkpoints, result] = [h("div"), h("div"), h("div"), h("div")];
  const draw = (): void => {
    screen.setTitle(`${titleOf(job)} (${capital(job.state.toLowerCase())})`);
    show(
      top,
      heading(
        [h("span", {}, titleOf(job)), stateOf(job)],
        mayAct &&
          actionsOf(job, isAdmin(screen.caller) || job.owner === screen.caller.user, refresh),
      ),
    );
    show(overview, overviewOf(job));
    show(result, resultOf(job, mayAct));
  };
  const refresh = poll(screen, async () => {
    job = await getJob(id);
    draw();
    show(
      checkpoints,
      checkpointsOf(
        job,
        await listAll("ListCheckpoints", "checkpoints", { parent: job.name }),
        mayAct,
      ),
    );
    return isLive(job) ? 1000 : 3000;
  });
  draw();
  const trains = job.kind === "TRAIN";
  show(
    screen.root,
    top,
    overview,
    trains && liveCharts(screen, [id], () => JSON.stringify([job.state, job.step, job.metrics])),
    liveLog(screen, id),
    h(
      "div",
      { class: "columns" },
      h("div", {}, trains && card("Checkpoints", checkpoints), card("Result", result)),
      card("Settings", settingsOf(job)),
    ),
  );
}
