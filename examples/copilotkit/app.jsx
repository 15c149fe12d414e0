import { CopilotChat, CopilotKitProvider, useDefaultRenderTool, useInterrupt } from "@copilotkit/react-core/v2";
import "@copilotkit/react-core/v2/styles.css";
import { useState } from "react";
import { createRoot } from "react-dom/client";

// The demo's keys. A real page sends its signed-in user's token.
const KEYS = { Acme: "acme-key", Globex: "globex-key" };

function Approval({ interrupt, answer }) {
  const [answered, setAnswered] = useState(false);
  const decide = (approved) => {
    setAnswered(true);
    answer({ approved }, interrupt.id);
  };
  return (
    <fieldset className="approval" disabled={answered}>
      <strong>{interrupt.message}</strong>
      <code>{JSON.stringify(interrupt.metadata?.arguments)}</code>
      <button onClick={() => decide(true)}>Approve</button>
      <button onClick={() => decide(false)}>Refuse</button>
    </fieldset>
  );
}

function Desk() {
  useDefaultRenderTool();
  // One reply can hold several gated calls. CopilotKit resumes the run once each has its answer.
  useInterrupt({
    render: ({ interrupts, resolve }) => (
      <>
        {interrupts.map((each) => (
          <Approval key={each.id} interrupt={each} answer={resolve} />
        ))}
      </>
    ),
  });
  return <CopilotChat labels={{ chatInputPlaceholder: "Where is order 1001?" }} />;
}

function App() {
  const [shop, setShop] = useState("Acme");
  const headers = { Authorization: `Bearer ${KEYS[shop]}` };
  return (
    <>
      <label>
        Shop{" "}
        <select value={shop} onChange={(event) => setShop(event.target.value)}>
          {Object.keys(KEYS).map((name) => (
            <option key={name}>{name}</option>
          ))}
        </select>
      </label>
      <main>
        {/* The key starts a new chat, so that one shop's messages are never sent as another's. */}
        <CopilotKitProvider key={shop} runtimeUrl="/copilotkit" headers={headers} enableInspector={false}>
          <Desk />
        </CopilotKitProvider>
      </main>
    </>
  );
}

createRoot(document.getElementById("root")).render(<App />);
