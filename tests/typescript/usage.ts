// A controller's use of the generated types. It is only compiled, beside them.

import type { components, paths } from "./api";

type Schemas = components["schemas"];
type Chat = paths["/v1/chat/completions"]["post"];
type Responses = paths["/v1/responses"]["post"];
type Json<Part extends { content: { "application/json": unknown } }> =
  Part["content"]["application/json"];

export const append: Json<Chat["requestBody"]> = {
  conversation_id: "story",
  history: "append",
  branch_name: "side",
  truncation: "auto",
  messages: [{ role: "user", content: [{ type: "text", text: "Go right." }] }],
  tools: [{ type: "function", function: { name: "look" } }],
  tool_choice: { type: "function", function: { name: "look" } },
};

export const retry: Chat["parameters"]["header"] = { "Idempotency-Key": "turn-2" };

export const save: Schemas["SaveRequest"] = { conversation_id: "story", metadata: { step: 1 } };

// @ts-expect-error: the types would be of no use if they took anything.
export const mistaken: Schemas["ChatRequest"] = { history: "prepend" };

export function rollBackTo(reply: Json<Chat["responses"][200]>): Schemas["RestoreRequest"] {
  return { conversation_id: reply.conversation_id, state_id: reply.state_id };
}

export function calledTools(response: Json<Responses["responses"][200]>): string[] {
  return response.output.flatMap((item) => (item.type === "function_call" ? [item.name] : []));
}

export function transcript(read: Schemas["Messages"]): string {
  return read.text ?? (read.messages ?? []).map((message) => message.content).join("\n");
}
