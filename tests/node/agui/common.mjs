// What each scenario script shares. A script takes the server's URL, and prints what its client ended up holding.
import { randomUUID } from "node:crypto";
import { format } from "node:util";

export const url = process.argv[2];
export const headers = { Authorization: "Bearer ada" };
export const pick = { name: "pick", description: "Pick a colour" };

// The clients report stripped fields and failed patches only on the console.
const warnings = [];
delete process.env.SUPPRESS_TRANSFORMATION_WARNINGS;
console.warn = console.error = (...parts) => warnings.push(format(...parts));

export function say(agent, content) {
  agent.addMessage({ id: randomUUID(), role: "user", content });
}

export function approvals(agent) {
  return agent.pendingInterrupts.map(({ id }) => ({ interruptId: id, status: "resolved", payload: { approved: true } }));
}

/** Runs each scenario on a thread of its name, with an agent from `connect`. */
export async function report(connect, scenarios) {
  const results = {};
  for (const [name, scenario] of Object.entries(scenarios)) {
    const agent = await connect(name);
    const endings = [];
    agent.subscribe({
      onRunFinishedEvent: ({ event }) => void endings.push(event.outcome?.type ?? "success"),
      onRunErrorEvent: ({ event }) => void endings.push(event.code),
    });
    await scenario(agent).catch((error) => warnings.push(`Thrown: ${error.stack}`));
    results[name] = { messages: agent.messages, state: agent.state, endings, warnings: warnings.splice(0) };
  }
  process.stdout.write(`\n${JSON.stringify(results)}\n`, () => process.exit());
}

/** The scenarios that every client goes through. `run(agent, parameters)` and `stop(agent)` are the client's own. */
export function sharedScenarios(run, stop) {
  const turn = (agent, content) => (say(agent, content), run(agent));
  return {
    async conversation(agent) {
      for (const content of ["look_up", "think", "look_up"]) await turn(agent, content);
    },
    async state(agent) {
      agent.setState({ notes: ["mine"] });
      await turn(agent, "note");
      agent.setState({ ...agent.state, theme: "dark" });
      await turn(agent, "note");
    },
    async stop(agent) {
      const { unsubscribe } = agent.subscribe({ onTextMessageContentEvent: () => void setTimeout(stop, 0, agent) });
      await turn(agent, "hang");
      unsubscribe();
      await turn(agent, "hello");
    },
    async regenerate(agent) {
      await turn(agent, "hello");
      await turn(agent, "look_up");
      agent.setMessages(agent.messages.slice(0, 3));
      await run(agent);
    },
    async error(agent) {
      await turn(agent, "fail");
      await turn(agent, "hello");
    },
    async subagent(agent) {
      await turn(agent, "delegate");
      await run(agent, { resume: approvals(agent) });
      await turn(agent, "hello");
    },
  };
}
