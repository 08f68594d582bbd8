// Text becomes a text node, and never markup.

export type Child = Node | string | false | null | undefined | Child[];
type Handler = (event: Event) => unknown;
type Attributes = Record<string, string | number | boolean | undefined | Handler>;

function nodesOf(children: Child[]): Node[] {
  return children.flatMap((child) => {
    if (Array.isArray(child)) return nodesOf(child);
    if (!child) return [];
    return typeof child === "string" ? document.createTextNode(child) : child;
  });
}

/** An attribute such as `onclick` with a function becomes a listener. */
export function h<Tag extends keyof HTMLElementTagNameMap>(
  tag: Tag,
  attributes: Attributes = {},
  ...children: Child[]
): HTMLElementTagNameMap[Tag] {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name.slice(2), value);
    else if (value === true) element.setAttribute(name, "");
    else if (value !== false && value !== undefined) element.setAttribute(name, String(value));
  }
  element.append(...nodesOf(children));
  return element;
}

const identityOf = (control: Element): string =>
  control.getAttribute("aria-label") ?? control.getAttribute("href") ?? control.textContent;

/** Replaces what has changed, and keeps the keyboard's place and the scrolling of tables. */
export function show(place: Element, ...children: Child[]): void {
  const nodes = nodesOf(children);
  const old = [...place.childNodes];
  if (nodes.length === old.length && nodes.every((node, at) => node.isEqualNode(old[at] ?? null)))
    return;
  const focused = place.contains(document.activeElement) ? document.activeElement : null;
  const scrolled = place.querySelector(".table")?.scrollLeft;
  place.replaceChildren(...nodes);
  if (scrolled) place.querySelector(".table")?.scrollTo(scrolled, 0);
  if (!focused) return;
  [...place.querySelectorAll<HTMLElement>(focused.tagName)]
    .find((control) => identityOf(control) === identityOf(focused))
    ?.focus({ preventScroll: true });
}
