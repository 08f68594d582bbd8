import { idOf, settingOf, textOf } from "../format";
import type { Job, Value } from "../types";

const quoted = (word: string): string =>
  /^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", `'\\''`)}'`;

/** A job that is being put together. */
export class Draft {
  private readonly values = new Map<string, Value>();
  /** Of the keys whose values are files' ids. */
  private readonly fileNames = new Map<string, string>();
  private readonly listeners: ((key: string) => void)[] = [];

  constructor(private readonly original?: Job) {
    const given = original?.spec ?? { lora_r: "16", learning_rate: "2e-4" };
    for (const [key, value] of Object.entries(given)) {
      if (value === undefined || textOf(value) === "" || key === "output_dir") continue;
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
      const words = Array.isArray(value) ? value : [this.text(key)];
      // A value that looks like a flag must be joined to its own.
      return `--${key.replace(/^model_name_or_path$/, "model")}${words[0]?.startsWith("--") ? "=" : " "}${words.map(quoted).join(" ")}`;
    });
    return ["hone submit", ...flags].join(" \\\n  ");
  }
}
