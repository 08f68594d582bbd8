import { call, getJob, linkTo } from "../api";
import { h, show } from "../dom";
import { idOf } from "../format";
import { isPassing, pause, type Screen } from "../screen";
import type { Findings, Job, LogLine } from "../types";
import { empty, loading, messageOf, notice } from "../widgets";
import type { Draft } from "./draft";
import { describeFindings } from "./findings";

async function discard(job: Job): Promise<void> {
  // It may have ended by itself, and then cannot be cancelled.
  await call("api/CancelJob", { name: job.name }).catch(() => undefined);
  await call("api/DeleteJob", { name: job.name });
}

async function warningsOf(job: Job): Promise<string[]> {
  const { lines } = await call<{ lines: LogLine[] }>(`api/jobs/${idOf(job)}/log`);
  // The bad rows have a table of their own.
  return lines
    .filter((line) => line.is_fault && !line.text.includes("bad row"))
    .map((line) => line.text.replace(/^warning: /, ""));
}

/** Has a worker check the draft whenever that has changed. */
export function livePreview(screen: Screen, draft: Draft): HTMLElement {
  const status = h("div");
  const findings = h("div", { class: "findings" });
  let version = 0;

  const check = async (isCurrent: () => boolean): Promise<void> => {
    let job = await call<Job>("api/SubmitJob", { ...draft.submission, check: 3 });
    try {
      for (; job.state === "PREPARING" && isCurrent(); job = await getJob(idOf(job))) {
        show(status, loading(job.obstacle ? `Waiting: ${job.obstacle}` : "Checking…"));
        await pause(200);
      }
      if (!isCurrent()) return;
      if (job.state !== "SUCCEEDED") throw new Error(job.state_reason || "The check was stopped.");
      const found = await call<Findings>(
        await linkTo({ job: Number(idOf(job)), path: "findings.json" }),
      );
      const warnings = await warningsOf(job);
      if (isCurrent()) show(findings, describeFindings(found, warnings, draft));
    } finally {
      await discard(job);
    }
  };

  const start = async (): Promise<void> => {
    const own = ++version;
    const isCurrent = (): boolean => own === version && !screen.signal.aborted;
    show(status, draft.isComplete && loading("Checking…"));
    if (!draft.isComplete) {
      show(
        findings,
        empty(
          "Name a model and add a file",
          "Its rows are then checked, and you see what the model will learn and how much memory that takes.",
        ),
      );
      return;
    }
    await pause(700);
    try {
      if (isCurrent()) await check(isCurrent);
    } catch (error) {
      if (isCurrent()) show(findings, notice("fault", messageOf(error)));
      if (isCurrent() && isPassing(error)) void start();
    }
    if (isCurrent()) show(status);
  };
  draft.onChange((key) => void (key === "run_name" || start()));
  void start();
  return h("div", {}, status, findings);
}
