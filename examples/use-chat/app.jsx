import { useChat } from "@ai-sdk/react";
import {
  DefaultChatTransport,
  generateId,
  getToolName,
  isToolUIPart,
  lastAssistantMessageIsCompleteWithApprovalResponses,
} from "ai";
import { useEffect, useRef, useState } from "react";
import { createRoot } from "react-dom/client";

// The demo's key; a real page sends its signed-in user's token. A detached run goes on through a reload.
const headers = { Authorization: "Bearer acme-key", "X-Roundel-Detach": "true" };
const transport = new DefaultChatTransport({ api: "/chat", headers });

const id = new URLSearchParams(location.search).get("chat") || generateId();
history.replaceState(null, "", `?${new URLSearchParams({ chat: id })}`);

async function request(path, method = "GET") {
  const response = await fetch(`/chat${path}`, { method, headers });
  if (!response.ok && response.status !== 404) throw new Error(await response.text());
  return response.status === 200 ? response.json() : null;
}

function wordsOf(error) {
  try {
    return JSON.parse(error.message).error.message;
  } catch {
    return error.message;
  }
}

function Call({ part, answer }) {
  const { state, approval, output } = part;
  return (
    <div className="call">
      <code>
        {getToolName(part)} {JSON.stringify(part.input)}
      </code>
      {state === "approval-requested" && answer && (
        <p>
          {approval.descriptor.prompt}{" "}
          <button onClick={() => answer({ id: approval.id, approved: true })}>Approve</button>{" "}
          <button onClick={() => answer({ id: approval.id, approved: false })}>Refuse</button>
        </p>
      )}
      {state === "output-available" && <p>{typeof output === "string" ? output : JSON.stringify(output)}</p>}
      {state === "output-error" && <p>Failed: {part.errorText}</p>}
      {state === "output-denied" && <p>Refused</p>}
    </div>
  );
}

function Part({ part, answer }) {
  if (isToolUIPart(part)) return <Call part={part} answer={answer} />;
  if (part.type === "text") return <p>{part.text}</p>;
  if (!part.type.startsWith("source-")) return null;
  return (
    <cite title={part.providerMetadata?.roundel.quote}>
      {/^https?:/.test(part.url) ? <a href={part.url}>{part.title}</a> : part.title}
    </cite>
  );
}

function App() {
  const [threads, setThreads] = useState([]);
  const [input, setInput] = useState("");
  const [problem, setProblem] = useState();
  const [isLoaded, setIsLoaded] = useState(false);
  const isOutdated = useRef(false);
  const chat = useChat({
    id,
    transport,
    sendAutomaticallyWhen: lastAssistantMessageIsCompleteWithApprovalResponses,
    onData: ({ type, data }) => {
      if (type === "data-roundel-notice" && data.code === "outdated") isOutdated.current = true;
    },
    onFinish: ({ isError }) => isError || (isOutdated.current ? load() : list()).catch(setProblem),
  });

  const list = async () => setThreads((await request("/threads")).threads);

  async function load() {
    isOutdated.current = false;
    await list();
    const thread = await request(`/threads/${encodeURIComponent(id)}`);
    chat.setMessages(thread?.messages ?? []);
    return thread;
  }

  async function open() {
    setProblem(undefined);
    const thread = await load();
    setIsLoaded(true);
    if (thread?.activeRunId) {
      await chat.resumeStream();
      await load(); // the run may have ended before it could be resumed
    }
  }

  useEffect(() => void open().catch(setProblem), []);

  const isBusy = chat.status === "submitted" || chat.status === "streaming";
  const error = problem ?? chat.error;
  // With no message, the last one is sent again, and the turn goes on from its last saved step.
  const retry = () => (problem ? open().catch(setProblem) : chat.sendMessage());
  const stop = () => request(`/${encodeURIComponent(id)}/stop`, "POST").catch(setProblem);
  const submit = (event) => {
    event.preventDefault();
    chat.sendMessage({ text: input });
    setInput("");
  };

  return (
    <>
      <nav>
        <a href="/">New conversation</a>
        {threads.map((thread) => (
          <a key={thread.id} href={`?${new URLSearchParams({ chat: thread.id })}`} aria-current={thread.id === id}>
            {thread.title}
          </a>
        ))}
      </nav>
      <main>
        <div role="log">
          <div>
            {chat.messages.map((message) => (
              <article key={message.id} className={message.role}>
                {message.parts.map((part, index) => (
                  // An approval that is still open after the user has spoken is asked again in the last message.
                  <Part
                    key={index}
                    part={part}
                    answer={message === chat.messages.at(-1) && chat.addToolApprovalResponse}
                  />
                ))}
              </article>
            ))}
          </div>
        </div>
        {error && (
          <p role="alert">
            {wordsOf(error)} <button onClick={retry}>Try again</button>
          </p>
        )}
        <form onSubmit={submit}>
          <input
            aria-label="Message"
            placeholder="Where is order 1001?"
            value={input}
            onChange={(event) => setInput(event.target.value)}
          />
          <button disabled={!isLoaded || isBusy || !input.trim()}>Send</button>
          <button type="button" disabled={!isBusy} onClick={stop}>
            Stop
          </button>
        </form>
      </main>
    </>
  );
}

createRoot(document.getElementById("root")).render(<App />);
