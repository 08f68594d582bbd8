import { request } from "./api";

type Part = { type: "text"; text: string } | { type: "image_url"; image_url: { url: string } };

export interface Message {
  role: "system" | "user" | "assistant";
  content: string | Part[];
}

export interface Chunk {
  error?: { message: string };
  choices: {
    delta: { content?: string; reasoning_content?: string };
    finish_reason: string | null;
  }[];
  usage: { completion_tokens: number } | null;
}

/** The chunks of a streamed chat completion. It throws if they break off. */
export async function* streamChat(body: object, signal: AbortSignal): AsyncGenerator<Chunk> {
  const response = await request(
    "v1/chat/completions",
    { ...body, stream: true, stream_options: { include_usage: true } },
    { signal },
  );
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  for (let unread = ""; ;) {
    const text = (await reader?.read())?.value;
    if (text === undefined) throw new Error("The answer broke off.");
    const events = (unread + text).split("\n\n");
    unread = events.pop() ?? "";
    for (const event of events.filter((line) => line.startsWith("data: "))) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice("data: ".length)) as Chunk;
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}
