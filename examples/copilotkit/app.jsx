import {
  CopilotChat,
  CopilotKitProvider,
  useAgent,
  useCopilotKit,
  useDefaultRenderTool,
} from "@copilotkit/react-core/v2";
import "@copilotkit/react-core/v2/styles.css";
import { useEffect, useState } from "react";
import { createRoot } from "react-dom/client";

// The demo's keys. A real page sends its signed-in user's token.
const KEYS = { Acme: "acme-key", Globex: "globex-key" };

// The address holds the shop and the thread, so a reload keeps both.
const query = new URLSearchParams(location.search);
const shop = Object.hasOwn(KEYS, query.get("shop")) ? query.get("shop") : "Acme";
const thread = query.get("thread") || crypto.randomUUID();
history.replaceState(null, "", `?${new URLSearchParams({ shop, thread })}`);
const headers = { Authorization: `Bearer ${KEYS[shop]}` };

/** The stock card says "Done" for any result, a refusal or a failure too. */
function Call({ name, toolCallId, parameters }) {
  const { agent } = useAgent();
  const result = agent.messages.find((message) => message.role === "tool" && message.toolCallId === toolCallId);
  const hasFailed = result?.error || result?.metadata?.error;
  return (
    <div className="call">
      <code>
        {name} {JSON.stringify(parameters)}
      </code>
      <strong>{result ? (hasFailed ? "Failed" : "Done") : "Waiting"}</strong>
      {typeof result?.content === "string" && <p>{result.content}</p>}
    </div>
  );
}

/**
 * Takes the place of `useInterrupt`, which shows an answer as the call's result before the server has it, and forgets
 * the question if that answer cannot be sent.
 */
function Approvals() {
  const { copilotkit } = useCopilotKit();
  const { agent } = useAgent();
  const [interrupts, setInterrupts] = useState([]);
  useEffect(() => {
    const { unsubscribe } = agent.subscribe({
      onRunFinishedEvent: ({ interrupts = [] }) => setInterrupts(interrupts),
      onToolCallResultEvent: ({ event }) =>
        setInterrupts((open) => open.filter((each) => each.toolCallId !== event.toolCallId)),
      // The client sends nothing while it holds an unanswered interrupt, and goes on holding an answered one if that
      // run fails or is stopped. Roundel keeps them, and asks again for as long as one is open.
      onRunFinalized: () => void (agent.pendingInterrupts = []),
    });
    return unsubscribe;
  }, [agent]);
  const answer = (interruptId, approved) =>
    copilotkit.runAgent({ agent, resume: [{ interruptId, status: "resolved", payload: { approved } }] });
  return interrupts.map(({ id, message, metadata }) => (
    <fieldset key={id} className="approval" disabled={agent.isRunning}>
      <strong>{message}</strong>
      <code>{JSON.stringify(metadata?.arguments)}</code>
      <button onClick={() => answer(id, true)}>Approve</button>
      <button onClick={() => answer(id, false)}>Refuse</button>
    </fieldset>
  ));
}

/** CopilotKit reports errors only on the console. */
function Problem() {
  const { copilotkit } = useCopilotKit();
  const [message, setMessage] = useState();
  useEffect(() => {
    const { unsubscribe } = copilotkit.subscribe({
      onAgentRunStarted: () => setMessage(undefined),
      onError: ({ error }) => setMessage(error.message),
    });
    return unsubscribe;
  }, [copilotkit]);
  return message && <p role="alert">The desk did not answer. {message}</p>;
}

function Desk() {
  useDefaultRenderTool({ render: (call) => <Call {...call} /> });
  return (
    <>
      <main>
        <CopilotChat threadId={thread} labels={{ chatInputPlaceholder: "Where is order 1001?" }} />
      </main>
      <footer>
        <Approvals />
        <Problem />
      </footer>
    </>
  );
}

function App() {
  // A new page with a new thread, so that one shop's messages are never sent as another's.
  const open = (name) => location.assign(`?${new URLSearchParams({ shop: name })}`);
  return (
    <>
      <header>
        <label>
          Shop{" "}
          <select value={shop} onChange={(event) => open(event.target.value)}>
            {Object.keys(KEYS).map((name) => (
              <option key={name}>{name}</option>
            ))}
          </select>
        </label>
        <button onClick={() => open(shop)}>New conversation</button>
      </header>
      <CopilotKitProvider runtimeUrl="/copilotkit" headers={headers} enableInspector={false}>
        <Desk />
      </CopilotKitProvider>
    </>
  );
}

createRoot(document.getElementById("root")).render(<App />);
