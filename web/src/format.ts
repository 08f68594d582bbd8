import type { Job, StoredFile, Value } from "./types";

export const idOf = (resource: { name: string } | string): string =>
  (typeof resource === "string" ? resource : resource.name).replace(/^\w+\//, "");

export const capital = (text: string): string => text.charAt(0).toUpperCase() + text.slice(1);
export const count = (value: number): string => value.toLocaleString("en");
export const counted = (value: number, noun: string): string =>
  `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
export const figure = (value?: number | null): string =>
  typeof value === "number" ? value.toFixed(4) : "–";

export function bytes(size: number): string {
  const power = Math.min(Math.floor(Math.log2(Math.max(size, 1)) / 10), 4);
  return power === 0
    ? `${size} B`
    : `${(size / 1024 ** power).toFixed(1)} ${"KMGT".charAt(power - 1)}iB`;
}

export const sizeOf = (files: StoredFile[]): string =>
  bytes(files.reduce((sum, file) => sum + file.size_bytes, 0));

export function duration(seconds: number): string {
  const minutes = Math.floor(seconds / 60);
  if (minutes < 1) return `${Math.max(Math.floor(seconds), 0)} s`;
  if (minutes < 60) return `${minutes} min ${Math.floor(seconds % 60)} s`;
  if (minutes < 48 * 60) return `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
  return `${Math.round(minutes / 1440)} days`;
}

export const moment = (time: string): string =>
  new Date(time).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });

export const textOf = (value?: Value): string =>
  Array.isArray(value) ? value.join(", ") : String(value ?? "");

export const titleOf = (job: Job): string => textOf(job.spec.run_name) || `Job ${idOf(job)}`;

export const kindOf = (job: Job): string =>
  job.kind === "TRAIN" ? textOf(job.spec.method) || "sft" : job.kind.toLowerCase();

/** Without its owner, or the folders above it. */
export const modelOf = (job: Job): string =>
  textOf(job.spec.model_name_or_path).replace(/.*\//, "");

/** A file that came over HTTP is shown by its name, and not by its id. */
export function settingOf(job: Job, key: string): string {
  const text = textOf(job.spec[key]);
  const files = job.inputs.filter((file) => file.path.startsWith(`${key}/`));
  if (!text.startsWith("file-") || files.length === 0) return text;
  return files.map((file) => file.path.slice(key.length + 1)).join(", ");
}
