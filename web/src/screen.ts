// What every screen is given.

import { ApiError } from "./api";
import type { Token } from "./types";

export interface Screen {
  root: HTMLElement;
  /** What follows the screen's name in the address. */
  id: string;
  query: URLSearchParams;
  caller: Token;
  /** Aborted once another screen is shown. */
  signal: AbortSignal;
  setTitle(title: string): void;
  /** Tells whether the server answers. */
  setConnected(isConnected: boolean): void;
  /** Shows the error in place of the screen. */
  fail(error: unknown): void;
}

export const mayChange = (caller: Token): boolean => caller.role !== "VIEWER";
export const isAdmin = (caller: Token): boolean =>
  caller.role === "ADMIN" || caller.role === "ROLE_UNSPECIFIED";

export const isPassing = (error: unknown): boolean =>
  error instanceof ApiError && (error.status === 0 || error.status > 501);

export const pause = (milliseconds: number): Promise<void> =>
  new Promise((resolve) => setTimeout(resolve, milliseconds));

/** Puts the query into the address, so that the link can be shared, and stays on the screen. */
export function remember(query: URLSearchParams): void {
  const text = query.toString();
  history.replaceState(null, "", location.hash.replace(/\?.*/, "") + (text ? `?${text}` : ""));
}

/**
 * Runs `refresh` now and then, one run at a time, and outlasts a server that is away. A run may
 * return the milliseconds to the next. The function that this returns asks for a run at once.
 */
export function poll(screen: Screen, refresh: () => Promise<unknown>): () => void {
  let isWanted = false;
  let wake = (): void => undefined;
  const loop = async (): Promise<void> => {
    for (let isFirst = true; !screen.signal.aborted; isFirst = false) {
      const isDue = isFirst || isWanted || !document.hidden;
      isWanted = false;
      let wait: unknown;
      try {
        if (isDue) wait = await refresh();
        if (isDue) screen.setConnected(true);
      } catch (error) {
        if (!isPassing(error)) throw error;
        screen.setConnected(false);
      }
      await new Promise<void>((resolve) => {
        wake = resolve;
        setTimeout(resolve, isWanted ? 0 : typeof wait === "number" ? wait : 1500);
      });
    }
  };
  loop().catch((error: unknown) => screen.fail(error));
  return () => {
    isWanted = true;
    wake();
  };
}
