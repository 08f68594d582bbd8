// The form's controls, each made from the description of its key.

import { upload } from "../api";
import { type Child, h, show } from "../dom";
import type { Key } from "../types";
import { button, field, messageOf, select } from "../widgets";
import type { Draft } from "./draft";

const withCode = (text: string): Child[] =>
  text.split("`").map((piece, at) => (at % 2 === 1 ? h("code", {}, piece) : piece));

export function keyField(
  draft: Draft,
  key: Key,
  label = key.name,
  help: Child = withCode(key.meaning),
): HTMLElement {
  const choices = key.type === "bool" ? ["true", "false"] : key.type === "list" ? [] : key.choices;
  const set = (value: string): void => draft.set(key.name, value);
  const options = choices.map((choice): [string, string] => [choice, choice]);
  const typed = {
    spellcheck: "false",
    autocapitalize: "off",
    placeholder: key.default,
    oninput: () => set(control.value),
  };
  const control: HTMLInputElement | HTMLSelectElement | HTMLTextAreaElement =
    choices.length > 0
      ? select([["", key.default ? `${key.default} (default)` : "Default"], ...options], "", set)
      : key.name === "chat_template" || draft.text(key.name).includes("\n")
        ? h("textarea", { ...typed, rows: 2 })
        : h("input", typed);
  control.name = key.name;
  control.value = draft.text(key.name);
  draft.onChange((changed) => {
    if (changed === key.name && control.value !== draft.text(changed))
      control.value = draft.text(changed);
  });
  return help ? field(label, control, help) : field(label, control);
}

export function fileField(draft: Draft, key: string, label: string, hint: string): HTMLElement {
  const state = h("span", { class: "state", role: "status" });
  const remove = h("div");
  let latest: File | undefined;
  const rest = (): void => {
    show(state, draft.has(key) ? h("strong", {}, draft.text(key)) : hint);
    zone.classList.toggle("filled", draft.has(key));
    show(
      remove,
      draft.has(key) &&
        button("Remove", () => draft.set(key, ""), {
          class: "small",
          "aria-label": `Remove the ${label.toLowerCase()}`,
        }),
    );
  };
  const take = async (file?: File): Promise<void> => {
    if (!file) return;
    latest = file;
    try {
      const id = await upload(file, (share) =>
        show(state, `Uploading ${file.name}: ${Math.round(100 * share)}%`),
      );
      if (latest === file) draft.set(key, id, file.name);
    } catch (error) {
      show(state, h("span", { class: "fault" }, `${file.name}: ${messageOf(error)}`));
    }
    input.value = "";
  };
  const input: HTMLInputElement = h("input", {
    type: "file",
    class: "unseen",
    onchange: () => take(input.files?.[0]),
  });
  const zone = h(
    "div",
    { class: "drop" },
    h("label", {}, h("span", {}, label), input, state),
    remove,
  );
  zone.ondragover = () => zone.classList.add("over");
  zone.ondragleave = () => zone.classList.remove("over");
  zone.ondrop = (event) => {
    zone.classList.remove("over");
    void take(event.dataTransfer?.files[0]);
  };
  draft.onChange((changed) => {
    if (changed === key) rest();
  });
  rest();
  return zone;
}

/** All the keys, in groups that a search opens. */
export function allFields(draft: Draft, keys: Key[]): Child {
  const fields = keys.map((key) => ({ key, element: keyField(draft, key) }));
  const groups = [...new Set(keys.map((key) => key.group))].map((name) => {
    const own = fields.filter(({ key }) => key.group === name);
    const tally = h("small");
    const recount = (): void => {
      const set = own.filter(({ key }) => draft.has(key.name)).length;
      tally.textContent = set > 0 ? `${set} set` : "";
    };
    draft.onChange(recount);
    recount();
    return {
      own,
      element: h(
        "details",
        {},
        h("summary", {}, name, tally),
        own.map(({ element }) => element),
      ),
    };
  });
  const oninput = (): void => {
    const wanted = search.value.trim().toLowerCase();
    for (const { key, element } of fields)
      element.hidden = !`${key.name} ${key.meaning}`.toLowerCase().includes(wanted);
    for (const { own, element } of groups) {
      element.hidden = own.every((entry) => entry.element.hidden);
      element.open = wanted !== "";
    }
  };
  const search = h("input", {
    type: "search",
    placeholder: "Find a setting",
    "aria-label": "Find a setting",
    oninput,
  });
  return [search, groups.map(({ element }) => element)];
}
