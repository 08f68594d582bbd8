import { ApiError, call, getJob } from "../api";
import { type Attachment, Attachments, thumbnail } from "../attachments";
import { type Message, streamChat } from "../chat";
import { h, show } from "../dom";
import { counted, idOf, kindOf, modelOf, titleOf } from "../format";
import type { Screen } from "../screen";
import type { Job } from "../types";
import {
  button,
  empty,
  field,
  heading,
  linkButton,
  loading,
  messageOf,
  notice,
  select,
} from "../widgets";

/** One model's side of the conversation. */
class Pane {
  private static chunksSoFar = 0;
  readonly element: HTMLElement;
  private frame = 0;
  private readonly turns = h("div", { class: "turns", tabindex: 0 });
  private messages: Message[] = [];

  constructor(
    private readonly model: string,
    title: string,
    name: string,
  ) {
    this.element = h(
      "section",
      { class: "card pane", "aria-label": title },
      h("h2", {}, title, h("small", {}, name)),
      this.turns,
    );
    this.clear();
  }

  clear(): void {
    this.messages = [];
    show(this.turns, h("p", { class: "hint" }, "Its answers appear here."));
  }

  /** Once a frame, however many chunks come. */
  private scrollSoon(): void {
    cancelAnimationFrame(this.frame);
    this.frame = requestAnimationFrame(() => (this.turns.scrollTop = this.turns.scrollHeight));
  }

  async ask(
    question: string,
    images: Attachment[],
    opening: Message[],
    settings: object,
    signal: AbortSignal,
  ): Promise<void> {
    const parts = images.map(({ url }) => ({ type: "image_url" as const, image_url: { url } }));
    const content = parts.length ? [...parts, { type: "text" as const, text: question }] : question;
    const asked: Message[] = [...this.messages, { role: "user", content }];
    const [reasoning, text, footer] = [
      h("div", { class: "reasoning" }),
      h("div", { class: "text" }),
      h("div", {}, loading("Waiting for the model…")),
    ];
    this.turns.querySelector(".hint")?.remove();
    this.turns.append(
      h(
        "div",
        { class: "question" },
        images.length > 0 && h("div", { class: "attachments" }, images.map(thumbnail)),
        question,
      ),
      h("div", { class: "answer" }, reasoning, text, footer),
    );
    const body = { ...settings, model: this.model, messages: [...opening, ...asked] };
    const write = async (): Promise<void> => {
      const before = Pane.chunksSoFar;
      const [thought, said] = [reasoning.appendChild(new Text()), text.appendChild(new Text())];
      let isCut = false;
      try {
        for await (const { choices, usage } of streamChat(body, signal)) {
          Pane.chunksSoFar += 1;
          thought.appendData(choices[0]?.delta.reasoning_content ?? "");
          said.appendData(choices[0]?.delta.content ?? "");
          isCut ||= choices[0]?.finish_reason === "length";
          show(
            footer,
            usage &&
              h(
                "small",
                {},
                counted(usage.completion_tokens, "token"),
                isCut && ", cut at the limit",
              ),
          );
          this.scrollSoon();
        }
      } catch (error) {
        // The other pane's model has had the only device.
        if (error instanceof ApiError && error.status === 503 && Pane.chunksSoFar > before)
          return write();
        show(
          footer,
          signal.aborted ? h("small", {}, "Stopped") : notice("fault", messageOf(error)),
        );
      }
    };
    this.scrollSoon();
    await write();
    if (text.isConnected && text.textContent)
      this.messages = [...asked, { role: "assistant", content: text.textContent }];
  }
}

function conversation(screen: Screen, job: Job): HTMLElement[] {
  const panes = [
    new Pane(`base:${idOf(job)}`, "Base model", modelOf(job)),
    new Pane(`job:${idOf(job)}`, "Tuned model", titleOf(job)),
  ];
  const system = h("input", { placeholder: "None" });
  const temperature = h("input", { type: "number", min: 0, max: 2, step: 0.1, value: 0 });
  const limit = h("input", { type: "number", min: 1, value: 256 });
  const question = h("textarea", {
    rows: 2,
    "aria-label": "Message",
    placeholder: "Ask both models. Enter sends, and Shift+Enter starts a line.",
  });
  const attachments = new Attachments(question);
  let running: AbortController | undefined;
  screen.signal.addEventListener("abort", () => running?.abort());

  const send = async (): Promise<void> => {
    const text = question.value;
    if (running || (!text.trim() && attachments.isEmpty)) return;
    const images = attachments.take();
    const { signal } = (running = new AbortController());
    question.value = "";
    toggle.textContent = "Stop";
    const opening: Message[] = system.value ? [{ role: "system", content: system.value }] : [];
    const settings = {
      temperature: temperature.valueAsNumber,
      max_completion_tokens: limit.valueAsNumber,
    };
    await Promise.all(panes.map((pane) => pane.ask(text, images, opening, settings, signal)));
    running = undefined;
    toggle.textContent = "Send";
  };
  const toggle: HTMLElement = h(
    "button",
    { class: "primary", onclick: () => (running ? running.abort() : send()) },
    "Send",
  );
  question.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    void send();
  };
  const clear = (): void => {
    running?.abort();
    for (const pane of panes) pane.clear();
  };
  return [
    h(
      "div",
      { class: "knobs" },
      field("System prompt", system),
      field("Temperature", temperature),
      field("Most tokens", limit),
    ),
    h(
      "div",
      { class: "columns" },
      panes.map((pane) => pane.element),
    ),
    attachments.list,
    h(
      "div",
      { class: "composer" },
      question,
      h("div", { class: "actions" }, attachments.controls, button("Clear", clear), toggle),
    ),
  ];
}

export async function playgroundScreen(screen: Screen): Promise<void> {
  screen.setTitle("Playground");
  const listed = await call<{ jobs: Job[] }>("api/ListJobs", {
    states: ["SUCCEEDED"],
    kind: "TRAIN",
    page_size: 200,
  });
  const jobs = listed.jobs.filter(
    (job) => job.summary?.total_steps && !["classify", "reward"].includes(kindOf(job)),
  );
  const named = screen.query.get("job");
  const job = named ? await getJob(named) : jobs[0];
  if (!job) {
    show(
      screen.root,
      heading("Playground"),
      h(
        "div",
        { class: "card" },
        empty(
          "No tuned model yet",
          "Once a job has succeeded, you can talk to its result and its base side by side.",
          linkButton("Tune a model", "#/new", "primary"),
        ),
      ),
    );
    return;
  }
  if (!jobs.some((other) => other.name === job.name)) jobs.push(job);
  const chooser = select(
    jobs.map((other) => [idOf(other), `#${idOf(other)} ${titleOf(other)}`]),
    idOf(job),
    (id) => (location.hash = `#/playground?job=${id}`),
  );
  chooser.ariaLabel = "Job";
  show(screen.root, heading("Playground", chooser), conversation(screen, job));
}
