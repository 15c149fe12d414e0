// The AI SDK's OpenAI provider. It sends its whole transcript each time, with references for what the server stored.
import assert from "node:assert/strict";
import test from "node:test";
import { createOpenAI } from "@ai-sdk/openai";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const provider = createOpenAI({ baseURL: process.argv[2], apiKey: "ada" });
const weather = tool({ inputSchema: z.object({ city: z.string() }), execute: ({ city }) => `rain in ${city}` });

function chat(model, generate) {
  const messages = [];
  return async (role, content) => {
    messages.push({ role, content });
    const result = await generate({ model, messages, tools: { weather }, stopWhen: stepCountIs(3), temperature: 1 });
    messages.push(...(await result.response).messages);
    assert.deepEqual(await result.warnings, []);
    return { text: await result.text, content: await result.content };
  };
}

for (const generate of [generateText, streamText]) {
  for (const api of ["responses", "chat"]) {
    test(`${generate.name} has turns and calls over ${api}`, async () => {
      const say = chat(provider[api]("desk"), generate);
      await say("user", "one");
      assert.equal((await say("user", "weather")).text, "Result: rain in Oslo");
      assert.equal((await say("user", "two")).text, "one weather two");
    });
  }

  test(`${generate.name} answers approvals, and talks on`, async () => {
    const say = chat(provider("desk"), generate);
    await say("user", "one");
    for (const approved of [true, false]) {
      const { approvalId } = (await say("user", "refund")).content.find((part) => part.type === "tool-approval-request");
      const answer = { type: "tool-approval-response", approvalId, approved, providerExecuted: true };
      assert.equal((await say("tool", [answer])).text === "Result: refunded", approved);
    }
    assert.equal((await say("user", "two")).text, "one refund refund two");
  });
}
