import { call, getJob } from "../api";
import { type Child, h, show } from "../dom";
import { Draft } from "../form/draft";
import { allFields, fileField, keyField } from "../form/fields";
import { livePreview } from "../form/preview";
import { idOf, titleOf } from "../format";
import type { Screen } from "../screen";
import type { Job, Key } from "../types";
import { button, card, copyable, heading, messageOf, notice } from "../widgets";

const MAIN_KEYS: Record<string, string> = {
  run_name: "Name",
  method: "Method",
  lora_r: "LoRA rank",
  learning_rate: "Learning rate",
  num_train_epochs: "Epochs",
  per_device_train_batch_size: "Batch size",
};
const OWN_FIELDS = ["model_name_or_path", "train_file", "validation_file"];

function submitButton(draft: Draft, refusal: HTMLElement): HTMLElement {
  // If the answer is lost, another click finds the same job.
  const newKey = (): string => crypto.getRandomValues(new Uint32Array(4)).join("-");
  let key = newKey();
  const submit = async (): Promise<void> => {
    try {
      const job = await call<Job>("api/SubmitJob", draft.submission, {
        headers: { "Idempotency-Key": key },
      });
      location.hash = `#/jobs/${idOf(job)}`;
    } catch (error) {
      show(refusal, notice("fault", messageOf(error)));
    }
  };
  const control = button("Submit", submit, { class: "primary" });
  control.disabled = !draft.isComplete;
  draft.onChange(() => {
    key = newKey();
    control.disabled = !draft.isComplete;
    show(refusal);
  });
  return control;
}

export async function newJobScreen(screen: Screen): Promise<void> {
  screen.setTitle("New job");
  const cloned = screen.query.get("clone");
  const [keys, models, original] = await Promise.all([
    call<Key[]>("api/keys"),
    call<{ data: { id: string }[] }>("v1/models"),
    cloned ? getJob(cloned) : undefined,
  ]);
  const draft = new Draft(original);
  const labelled = (name: string, label: string, help: Child = false): HTMLElement[] =>
    keys.filter((key) => key.name === name).map((key) => keyField(draft, key, label, help));

  const model = labelled("model_name_or_path", "Model", [
    "A Hub id, a tuned model, or a path under a worker's ",
    h("code", {}, "--model_root"),
    ".",
  ]);
  model[0]?.querySelector("input")?.setAttribute("list", "models");
  const command = h("div", {}, copyable(draft.command));
  draft.onChange(() => show(command, copyable(draft.command)));
  const refusal = h("div");

  const form = h(
    "div",
    {},
    card(
      "Model and data",
      model,
      h(
        "datalist",
        { id: "models" },
        models.data.map(({ id }) => h("option", { value: id })),
      ),
      fileField(
        draft,
        "train_file",
        "Training file",
        "Drop JSON Lines, CSV, Parquet or text here, or browse",
      ),
      fileField(draft, "validation_file", "Validation file", "Optional"),
    ),
    card(
      "Training",
      h(
        "div",
        { class: "pairs" },
        Object.entries(MAIN_KEYS).map(([name, label]) => labelled(name, label)),
      ),
      h("small", {}, "Without a LoRA rank, every weight is tuned."),
    ),
    card(
      "All settings",
      allFields(
        draft,
        keys.filter(({ name }) => !(name in MAIN_KEYS) && !OWN_FIELDS.includes(name)),
      ),
    ),
  );
  show(
    screen.root,
    heading(original ? `Clone of ${titleOf(original)}` : "New job", submitButton(draft, refusal)),
    refusal,
    h(
      "div",
      { class: "columns" },
      form,
      h(
        "div",
        {},
        card("Preview", livePreview(screen, draft)),
        card("The same job as a command", command),
      ),
    ),
  );
}
