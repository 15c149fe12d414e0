// The line that says what is going on. A screen reader announces it.
import { html, useEffect, useState } from "../view.js";

const QUIET_SECONDS = 20;

export function Activity({ conversation, isSignedOut }) {
  const { run, runs, interrupts } = conversation;
  const [, setNow] = useState();
  useEffect(() => {
    const clock = run && setInterval(() => setNow(Date.now()), 1000);
    return () => clearInterval(clock);
  }, [run]);

  if (!run) {
    const words = interrupts.length ? "The agent waits for your answer." : runs.length > 0 && "The run has ended.";
    return html`<div class="activity" role="status"><span class="unseen">${words}</span></div>`;
  }
  const quiet = Math.floor((Date.now() - run.heardAt) / 1000);
  const isQuiet = quiet >= QUIET_SECONDS && !isSignedOut && !run.isStopping;
  return html`
    <div class="activity" role="status">
      <span class="pulse" />
      <span>
        ${isQuiet ? "This is taking longer than usual. You can wait, or stop and try again." : doing(run, isSignedOut)}
        ${
          isQuiet &&
          html`
            <span aria-hidden="true">${` Nothing has come for ${lengthOf(quiet)}.`}</span>
          `
        }
      </span>
    </div>
  `;
}

function doing({ phase, isStopping, delay }, isSignedOut) {
  if (isSignedOut && (phase !== "live" || isStopping)) return "Waiting for you to sign in…";
  if (isStopping) return "Stopping…";
  return { sending: "Sending…", live: delay ?? "Working…", reconnecting: "Reconnecting…" }[phase];
}

const lengthOf = (seconds) => (seconds < 120 ? `${seconds} s` : `${Math.floor(seconds / 60)} min`);
