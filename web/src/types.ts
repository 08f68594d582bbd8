// The messages of hone.v1 in JSON, as far as the page reads them.

export type State =
  "PREPARING" | "QUEUED" | "RUNNING" | "PAUSED" | "SUCCEEDED" | "FAILED" | "CANCELLED";
export type Value = string | number | boolean | string[];
export type Spec = Record<string, Value | undefined>;

export interface StoredFile {
  path: string;
  size_bytes: number;
}

export interface Job {
  name: string;
  kind: "TRAIN" | "GENERATE" | "EXPORT" | "CHECK" | "CHAT";
  spec: Spec;
  inputs: StoredFile[];
  result: StoredFile[];
  state: State;
  state_reason: string;
  obstacle: string;
  waiting_reason: string;
  stopping: string;
  step: number;
  owner: string;
  readers: string[];
  worker: string;
  create_time: string;
  start_time?: string;
  end_time?: string;
  summary?: { total_steps: number };
  progress?: { tokens: number; seconds_per_step: number };
  metrics: Record<string, number | null | undefined>;
  lineage: { reference: string }[];
}

export interface Checkpoint {
  step: number;
  best_step: number;
  interim: boolean;
  files: StoredFile[];
  metrics: Record<string, number | null | undefined>;
}

export interface Worker {
  name: string;
  labels: string[];
  devices: { id: string; description: string; memory_bytes: number }[];
  gpus: { device: string; utilization?: number }[];
  jobs: string[];
  draining: boolean;
  disk_free_bytes: number;
}

export interface Token {
  name: string;
  user: string;
  role: "ROLE_UNSPECIFIED" | "ADMIN" | "USER" | "VIEWER" | "WORKER";
  create_time?: string;
  revoke_time?: string;
}

export interface Key {
  name: string;
  group: string;
  type: string;
  default: string;
  choices: string[];
  meaning: string;
}

export interface LogLine {
  sequence: number;
  time: string;
  text: string;
  is_fault: boolean;
}

export type MemoryPlan = Record<string, number | undefined> & { obstacle: string };

export interface Findings {
  refusal?: string;
  total_steps?: number;
  parts: {
    key: string;
    rows: number;
    tokens: number;
    learnt_tokens: number;
    longest_example: number;
  }[];
  bad_row_count: number;
  bad_rows: { file: string; unit: string; first: number; last: number; reason: string }[];
  notes: string[];
  shown: {
    place: string;
    tokens: number;
    learnt_tokens: number;
    sequences: { text: string; learnt: boolean }[][];
  }[];
  memory: Record<string, MemoryPlan>;
}
