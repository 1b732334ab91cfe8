// A tool-result store to start from: pytest --sema-store=tool_results=tool_results.ts:Store

import type { ToolResultStore } from "./sema.d.ts";

export class Store implements ToolResultStore {
  #texts = new Map<string, string>();

  async put(ref: string, text: string) {
    if (!this.#texts.has(ref)) this.#texts.set(ref, text);
  }

  async get(ref: string) {
    return this.#texts.get(ref);
  }
}
