import { idOf, settingOf, textOf } from "../format";
import type { Job, Spec, Value } from "../types";

const quoted = (word: string): string =>
  /^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", `'\\''`)}'`;

const VALIDATION_KEYS = [
  "validation_file",
  "validation_sets",
  "dataset_name",
  "test_split_size",
  "validation_split_percentage",
];

/** The command line knows a tuned model by its job. */
const asReference = (name: string): string =>
  name.replace(/^ft:(?:[^:]*:){3}(\d+)/, "job:$1").replace(/^(job:\d+):ckpt-step-/, "$1@");

/** A job that is being put together. */
export class Draft {
  private readonly values = new Map<string, Value>();
  /** Of the keys whose values are files' ids. */
  private readonly fileNames = new Map<string, string>();
  private readonly listeners: ((key: string) => void)[] = [];

  constructor(private readonly original?: Job) {
    const given: Spec = original?.spec ?? { lora_r: "16", learning_rate: "2e-4" };
    // The server set these for want of validation rows, which a clone may get.
    const isUnmeasured = given.eval_strategy === "no" && !VALIDATION_KEYS.some((key) => given[key]);
    const settled = ["output_dir", ...(isUnmeasured ? ["eval_strategy", "eval_on_start"] : [])];
    for (const [key, value] of Object.entries(given)) {
      if (value === undefined || textOf(value) === "" || settled.includes(key)) continue;
      this.values.set(key, value);
      if (original && key.endsWith("_file")) this.fileNames.set(key, settingOf(original, key));
    }
  }

  has(key: string): boolean {
    return this.values.has(key);
  }

  text(key: string): string {
    return this.fileNames.get(key) ?? textOf(this.values.get(key));
  }

  set(key: string, value: string, fileName?: string): void {
    this.fileNames.delete(key);
    if (value === "") this.values.delete(key);
    else this.values.set(key, value);
    if (fileName) this.fileNames.set(key, fileName);
    for (const listener of this.listeners) listener(key);
  }

  onChange(listener: (key: string) => void): void {
    this.listeners.push(listener);
  }

  get isComplete(): boolean {
    return (
      this.has("model_name_or_path") &&
      ["train_file", "dataset_name", "datasets"].some((key) => this.has(key))
    );
  }

  /** The body of api/SubmitJob. */
  get submission(): object {
    return {
      keys: Object.fromEntries(this.values),
      clone_of: this.original && Number(idOf(this.original)),
    };
  }

  get command(): string {
    const rankOf = (key: string): number =>
      Number(key === "model_name_or_path") * 2 + Number(key.endsWith("_file"));
    const entries = [...this.values].toSorted(([one], [other]) => rankOf(other) - rankOf(one));
    const flags = entries.map(([key, value]) => {
      const words = Array.isArray(value) ? value : [asReference(this.text(key))];
      // A value that looks like a flag must be joined to its own.
      return `--${key.replace(/^model_name_or_path$/, "model")}${words[0]?.startsWith("--") ? "=" : " "}${words.map(quoted).join(" ")}`;
    });
    return ["hone submit", ...flags].join(" \\\n  ");
  }
}
