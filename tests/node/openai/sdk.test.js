// Run by tests/hosting/endpoints/openai/test_node_sdk.py, which serves the agent and passes its URL.
import assert from "node:assert/strict";
import test from "node:test";
import OpenAI from "openai";
import { zodResponseFormat, zodResponsesFunction, zodTextFormat } from "openai/helpers/zod";
import { z } from "zod";

const client = new OpenAI({ baseURL: new URL(process.argv[2]).href, apiKey: "ada", maxRetries: 0 });
const model = "desk";
const say = (content) => [{ role: "user", content }];
const Verdict = z.object({ score: z.number() });

test("the model list", async () => {
  assert.deepEqual((await client.models.list()).data.map((each) => each.id), ["desk"]);
});

test("a completion, whole and through the stream helper", async () => {
  const whole = await client.chat.completions.create({ model, messages: say("one two") });
  const stream = client.chat.completions.stream({
    model,
    messages: say("one two"),
    stream_options: { include_usage: true },
  });
  for (const completion of [whole, await stream.finalChatCompletion()]) {
    assert.equal(completion.choices[0].message.content, "one two");
    assert.equal(completion.usage.total_tokens, 3);
  }
});

test("parse, in both APIs", async () => {
  const response_format = zodResponseFormat(Verdict, "verdict");
  const completion = await client.chat.completions.parse({ model, messages: say("judge"), response_format });
  assert.deepEqual(completion.choices[0].message.parsed, { score: 4 });
  const response = await client.responses.parse({ model, input: "judge", text: { format: zodTextFormat(Verdict, "v") } });
  assert.deepEqual(response.output_parsed, { score: 4 });
});

test("runTools, whole and streamed", async () => {
  const weather = { name: "weather", parameters: { type: "object" }, parse: JSON.parse, function: (a) => `rain in ${a.city}` };
  for (const stream of [false, true]) {
    const tools = [{ type: "function", function: weather }];
    const runner = client.chat.completions.runTools({ model, messages: say("weather"), tools, stream });
    assert.equal(await runner.finalContent(), "Result: rain in Oslo");
  }
});

test("responses are streamed, continued, read and deleted", async () => {
  const first = await client.responses.create({ model, input: "one" });
  let text = "";
  const stream = client.responses.stream({ model, input: "two", previous_response_id: first.id });
  const second = await stream.on("response.output_text.delta", (event) => (text += event.delta)).finalResponse();
  assert.equal(text, "one two");
  assert.equal((await client.responses.retrieve(second.id)).output[0].id, second.output[0].id);
  await client.responses.delete(second.id);
  await assert.rejects(client.responses.retrieve(second.id), OpenAI.NotFoundError);
});

test("a tool loop over responses", async () => {
  const tools = [zodResponsesFunction({ name: "weather", parameters: z.object({ city: z.string() }) })];
  const first = await client.responses.stream({ model, input: "weather", tools }).finalResponse();
  const [call] = first.output;
  const input = [{ type: "function_call_output", call_id: call.call_id, output: `sun in ${call.parsed_arguments.city}` }];
  const second = await client.responses.create({ model, input, tools, previous_response_id: first.id });
  assert.equal(second.output_text, "Result: sun in Oslo");
});

test("an approval", async () => {
  const paused = await client.responses.stream({ model, input: "refund" }).finalResponse();
  const input = [{ type: "mcp_approval_response", approval_request_id: paused.output[0].id, approve: true }];
  const done = await client.responses.create({ model, input, previous_response_id: paused.id });
  assert.equal(done.output_text, "Result: refunded");
});

test("errors", async () => {
  await assert.rejects(client.chat.completions.create({ model, messages: say("one"), n: 2 }), { status: 400, param: "n" });
  await assert.rejects(client.chat.completions.stream({ model, messages: say("fail") }).done(), { code: "internal_error" });
  await assert.rejects(client.responses.stream({ model, input: "fail" }).done(), { code: "internal_error" });
});
