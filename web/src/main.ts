// The frame around the screens, and the way from an address to one of them.

import { ApiError, call, secret } from "./api";
import { h, show } from "./dom";
import { isPassing, mayChange, type Screen } from "./screen";
import { compareScreen } from "./screens/compare";
import { jobScreen } from "./screens/job";
import { jobsScreen } from "./screens/jobs";
import { newJobScreen } from "./screens/new_job";
import { playgroundScreen } from "./screens/playground";
import { signInForm } from "./screens/sign_in";
import { tokensScreen } from "./screens/tokens";
import { workersScreen } from "./screens/workers";
import type { Token } from "./types";
import { button, empty, linkButton, loading, messageOf, select } from "./widgets";

const screens = new Map<string, (screen: Screen) => unknown>([
  ["jobs", (screen) => (screen.id ? jobScreen(screen) : jobsScreen(screen))],
  ["compare", compareScreen],
  ["new", newJobScreen],
  ["playground", playgroundScreen],
  ["workers", workersScreen],
  ["tokens", tokensScreen],
]);

const links = h("nav", { "aria-label": "Sections" });
const account = h("div", { class: "account" });
const banner = h(
  "div",
  { class: "banner", role: "status", hidden: true },
  "The server does not answer. Trying again…",
);
const main = h("main", { tabindex: -1 });
let current = new AbortController();

function setTheme(theme: string): void {
  localStorage.setItem("theme", theme);
  document.documentElement.dataset.theme = theme;
}

function showFrame(section: string, caller?: Token): void {
  const entries: [string, string, boolean][] = caller
    ? [
        ["jobs", "Jobs", true],
        ["new", "New job", mayChange(caller)],
        ["playground", "Playground", mayChange(caller)],
        ["workers", "Workers", true],
        ["tokens", "Tokens", caller.role === "ADMIN"],
      ]
    : [];
  show(
    links,
    entries.map(
      ([name, label, isOffered]) =>
        isOffered &&
        h("a", { href: `#/${name}`, "aria-current": name === section && "page" }, label),
    ),
  );
  const themes = select(
    [
      ["system", "System"],
      ["light", "Light"],
      ["dark", "Dark"],
    ],
    localStorage.getItem("theme") ?? "system",
    setTheme,
  );
  themes.ariaLabel = "Theme";
  const signOut = (): void => {
    secret.set("");
    void navigate();
  };
  show(
    account,
    caller?.user &&
      h("span", { class: "user" }, h("strong", {}, caller.user), caller.role.toLowerCase()),
    themes,
    caller?.user && button("Sign out", signOut),
  );
}

function showFailure(error: unknown): void {
  if (error instanceof ApiError && error.status === 401) {
    document.title = "Sign in · Hone";
    showFrame("");
    main.replaceChildren(signInForm(secret.get() && messageOf(error), () => void navigate()));
    main.querySelector("input")?.focus();
    return;
  }
  const isMissing = error instanceof ApiError && error.status === 404;
  main.replaceChildren(
    empty(
      isMissing ? "Not found" : "This could not be shown",
      messageOf(error),
      isMissing ? linkButton("All jobs", "#/jobs") : button("Try again", navigate),
    ),
  );
}

async function navigate(): Promise<void> {
  current.abort();
  const own = (current = new AbortController());
  const address = new URL(location.hash.slice(1).replace(/^\/*/, "/"), location.origin);
  const [, given, id = ""] = address.pathname.split("/");
  const name = given || "jobs";
  const fail = (error: unknown): void => {
    if (own.signal.aborted) return;
    own.abort();
    showFailure(error);
    if (isPassing(error)) setTimeout(() => void (current === own && navigate()), 1500);
  };
  const root = h("div", { class: `screen ${screens.has(name) ? name : ""}` }, loading());
  if (!main.hasChildNodes()) main.append(loading());
  try {
    const caller = await call<Token>("api/GetCaller", {}, { signal: own.signal });
    showFrame(name === "compare" ? "jobs" : name, caller);
    banner.hidden = true;
    main.replaceChildren(root);
    main.focus();
    scrollTo(0, 0);
    const open = screens.get(name);
    if (!open) throw new ApiError(404, "There is no such page.");
    await open({
      root,
      id: decodeURIComponent(id),
      query: address.searchParams,
      caller,
      signal: own.signal,
      setTitle: (title) => {
        if (!own.signal.aborted) document.title = `${title} · Hone`;
      },
      setConnected: (isConnected) => (banner.hidden = isConnected),
      fail,
    });
  } catch (error) {
    fail(error);
  }
}

setTheme(localStorage.getItem("theme") ?? "system");
const brand = h(
  "a",
  { class: "brand", href: "#/jobs" },
  h("img", { src: "icon.svg", alt: "" }),
  "Hone",
);
document.body.append(h("aside", {}, brand, links, account), banner, main);
addEventListener("hashchange", () => void navigate());
// A file that misses its place would otherwise replace the page.
for (const type of ["dragover", "drop"]) addEventListener(type, (event) => event.preventDefault());
void navigate();
