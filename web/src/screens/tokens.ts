import { call, listAll } from "../api";
import { type Child, h, show } from "../dom";
import { capital, idOf, moment } from "../format";
import { poll, type Screen } from "../screen";
import type { Token } from "../types";
import {
  button,
  card,
  confirmed,
  copyable,
  field,
  heading,
  loading,
  messageOf,
  notice,
  pill,
  select,
  table,
} from "../widgets";

function creationForm(onCreated: () => void): Child {
  const user = h("input", { required: true, autocapitalize: "off", spellcheck: "false" });
  const role = select(
    ["user", "viewer", "worker", "admin"].map((name) => [name.toUpperCase(), capital(name)]),
    "USER",
    () => undefined,
  );
  const outcome = h("div");
  const onsubmit = async (event: Event): Promise<void> => {
    event.preventDefault();
    try {
      const { token, secret } = await call<{ token: Token; secret: string }>("api/CreateToken", {
        user: user.value.trim(),
        role: role.value,
      });
      show(
        outcome,
        notice(
          "info",
          `This is the token of ${token.user}, and also their API key. It is shown only once.`,
        ),
        copyable(secret),
      );
      user.value = "";
      onCreated();
    } catch (error) {
      show(outcome, notice("fault", messageOf(error)));
    }
  };
  return [
    h(
      "form",
      { class: "inline", onsubmit },
      field("User", user),
      field("Role", role),
      h("button", { class: "primary" }, "Create"),
    ),
    outcome,
  ];
}

export function tokensScreen(screen: Screen): void {
  const list = h("div", { class: "card flush" }, loading());
  const revoke = (token: Token): Child => {
    const act = async (): Promise<void> => {
      if (
        !(await confirmed(
          `Revoke token ${idOf(token)} of ${token.user}? Whatever uses it stops working at once.`,
          "Revoke token",
        ))
      )
        return;
      await call("api/RevokeToken", { name: token.name });
      refresh();
    };
    if (token.revoke_time) return h("span", { class: "quiet" }, moment(token.revoke_time));
    return button("Revoke", act, { class: "small", "aria-label": `Revoke token ${idOf(token)}` });
  };
  const refresh = poll(screen, async () => {
    show(
      list,
      table((await listAll<Token>("ListTokens", "tokens")).toReversed(), [
        {
          title: "User",
          style: "name",
          cell: (token) => [h("strong", {}, token.user), h("small", {}, `#${idOf(token)}`)],
        },
        { title: "Role", cell: (token) => capital(token.role.toLowerCase()) },
        {
          title: "State",
          style: "wide",
          cell: (token) => (token.revoke_time ? pill("Revoked", "") : pill("Active", "succeeded")),
        },
        {
          title: "Created",
          style: "quiet wide",
          cell: (token) => token.create_time && moment(token.create_time),
        },
        { title: h("span", { class: "unseen" }, "Revoke"), style: "number", cell: revoke },
      ]),
    );
    return 5000;
  });
  screen.setTitle("Tokens");
  show(screen.root, heading("Tokens"), card("New token", creationForm(refresh)), list);
}
