// The calls to the server. Paths are relative, so the page also works behind a proxy's prefix.

import type { Job } from "./types";

/** A status of 0 means that the server did not answer. */
export class ApiError extends Error {
  constructor(
    readonly status: number,
    message = "The server does not answer.",
  ) {
    super(message);
  }
}

/** It lasts as long as the tab. No cookie is used, so no other site can send it. */
export const secret = {
  get: (): string => sessionStorage.getItem("token") ?? "",
  set: (text: string): void => sessionStorage.setItem("token", text),
};

function errorOf(status: number, body: string): ApiError {
  try {
    return new ApiError(status, (JSON.parse(body) as { error: { message: string } }).error.message);
  } catch {
    return new ApiError(status, `The server answered with the status ${status}.`);
  }
}

export interface Options {
  signal?: AbortSignal;
  headers?: Record<string, string>;
}

/** With a body it is a POST. */
export async function request(
  path: string,
  body?: object,
  options: Options = {},
): Promise<Response> {
  const response = await fetch(path, {
    method: body ? "POST" : "GET",
    body: body && JSON.stringify(body),
    headers: { Authorization: `Bearer ${secret.get()}`, ...options.headers },
    signal: options.signal,
  }).catch((error: unknown) => {
    throw options.signal?.aborted ? error : new ApiError(0);
  });
  if (!response.ok) throw errorOf(response.status, await response.text());
  return response;
}

export async function call<T>(path: string, body?: object, options?: Options): Promise<T> {
  const response = await request(path, body, options);
  return (await response.json().catch(() => Promise.reject(new ApiError(0)))) as T;
}

export const getJob = (id: string): Promise<Job> => call("api/GetJob", { name: `jobs/${id}` });

/** Every page of a listing RPC. */
export async function listAll<T>(rpc: string, field: string, body: object = {}): Promise<T[]> {
  const all: T[] = [];
  let token = "";
  do {
    const page = await call<Record<string, unknown>>(`api/${rpc}`, {
      ...body,
      page_size: 1000,
      page_token: token,
    });
    all.push(...(page[field] as T[]));
    token = page.next_page_token as string;
  } while (token);
  return all;
}

// Unlike fetch, it reports an upload's progress, and parses markup without a script's help.
function send(xhr: XMLHttpRequest, body?: FormData): Promise<void> {
  return new Promise((resolve, reject) => {
    xhr.setRequestHeader("Authorization", `Bearer ${secret.get()}`);
    xhr.onerror = () => reject(new ApiError(0));
    xhr.onload = () => {
      if (xhr.status === 200) resolve();
      else reject(errorOf(xhr.status, xhr.responseType ? "" : xhr.responseText));
    };
    xhr.send(body);
  });
}

/** Returns the file's id. */
export async function upload(file: File, onProgress: (share: number) => void): Promise<string> {
  const form = new FormData();
  form.set("purpose", "fine-tune");
  // A job that takes the file keeps it for longer.
  form.set("expires_after[seconds]", String(7 * 86400));
  form.set("file", file);
  const xhr = new XMLHttpRequest();
  xhr.open("POST", "v1/files");
  xhr.upload.onprogress = (event) => onProgress(event.loaded / event.total);
  await send(xhr, form);
  return (JSON.parse(xhr.responseText) as { id: string }).id;
}

/** The figures that `hone report` draws. They are partial while a long log is still being read. */
export async function getCharts(ids: string[]): Promise<{ figures: Element[]; partial: boolean }> {
  const xhr = new XMLHttpRequest();
  xhr.open("GET", `api/charts?jobs=${ids.join(",")}`);
  xhr.responseType = "document";
  await send(xhr);
  return {
    figures: [...(xhr.responseXML?.querySelectorAll("figure") ?? [])],
    partial: xhr.getResponseHeader("X-Partial") !== null,
  };
}

export interface Download {
  job: number;
  step?: number;
  path?: string;
}

export async function linkTo(wanted: Download): Promise<string> {
  return (await call<{ url: string }>("api/downloads", wanted)).url;
}
