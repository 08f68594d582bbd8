import { secret } from "../api";
import { h } from "../dom";
import { field, notice } from "../widgets";

/** `refusal` is what the server said of the last token. */
export function signInForm(refusal: string, onDone: () => void): HTMLElement {
  const input = h("input", {
    type: "password",
    autocomplete: "off",
    required: true,
    pattern: "\\s*[!-~]+\\s*",
    placeholder: "hone_…",
  });
  const onsubmit = (event: Event): void => {
    event.preventDefault();
    secret.set(input.value.trim());
    onDone();
  };
  return h(
    "form",
    { class: "card sign-in", onsubmit },
    h("h1", {}, "Sign in"),
    refusal && notice("fault", refusal),
    field(
      "Token",
      input,
      "It is in the file ",
      h("code", {}, "token"),
      " of your credentials, and stays in this tab.",
    ),
    h("button", { class: "primary" }, "Sign in"),
  );
}
