// What the user can do with a turn: copy, regenerate or rate its answer, and go to another version of it.
import { Button, Dialog, IconButton, Problem, submitOnEnter, submitted, useFocus } from "../ui/controls.js";
import { html, useLayoutEffect, useRef, useState, useStore } from "../view.js";

export function AnswerActions({ conversation, message, question }) {
  const draft = useStore(conversation.draft);
  const [isCopied, setCopied] = useState(false);
  const [problem, setProblem] = useState(null);
  const { id, content } = message;
  const rating = conversation.ratings.get(id)?.rating;
  const comment = draft.get("comments", id);

  async function copy() {
    await navigator.clipboard.writeText(content);
    setCopied(true);
    setTimeout(() => setCopied(false), 1500);
  }

  /** Resolves to whether it was saved. */
  async function rate(verdict, words) {
    try {
      await conversation.rate(id, verdict, words);
      setProblem(null);
      return true;
    } catch (error) {
      setProblem(`Your rating was not saved. ${error.message}`);
      return false;
    }
  }

  function toggle(verdict) {
    const isNew = verdict !== rating;
    draft.put("comments", id, isNew && verdict === "down" ? "" : undefined);
    rate(isNew ? verdict : null);
  }

  async function sendComment() {
    if (await rate("down", comment.trim())) draft.put("comments", id, undefined);
  }

  const regenerate = () => conversation.redo(question.id, question.content);
  return html`
    <div class="actions">
      ${
        content &&
        navigator.clipboard &&
        html`<${IconButton} icon=${isCopied ? "check" : "copy"} label="Copy" kind="small" onClick=${copy} />`
      }
      <${IconButton}
        icon="thumb-up"
        label="Good answer"
        kind="small"
        aria-pressed=${rating === "up"}
        onClick=${() => toggle("up")}
      />
      <${IconButton}
        icon="thumb-down"
        label="Bad answer"
        kind="small"
        aria-pressed=${rating === "down"}
        onClick=${() => toggle("down")}
      />
      ${
        question &&
        html`
          <${IconButton}
            icon="reload"
            label="Regenerate"
            kind="small"
            disabled=${Boolean(conversation.run)}
            onClick=${regenerate}
          />
        `
      }
      ${conversation.ratings.get(id)?.comment && html`<span class="hint">Thank you for telling us.</span>`}
    </div>
    ${
      comment !== undefined &&
      html`
        <${Comment}
          text=${comment}
          onType=${(text) => draft.put("comments", id, text)}
          onSend=${sendComment}
        />
      `
    }
    <${Problem}>${problem}<//>
  `;
}

function Comment({ text, onType, onSend }) {
  const close = () => onType(undefined);
  return html`
    <form class="comment" onSubmit=${submitted(onSend)} onKeyDown=${({ key }) => key === "Escape" && close()}>
      <textarea
        ref=${useFocus()}
        rows="2"
        dir="auto"
        maxlength="4000"
        aria-label="What was wrong?"
        placeholder="What was wrong? (optional)"
        value=${text}
        onInput=${({ target }) => onType(target.value)}
        onKeyDown=${submitOnEnter}
      />
      <div class="buttons">
        <${Button} onClick=${close}>Skip<//>
        <${Button} kind="primary" type="submit">Send comment<//>
      </div>
    </form>
  `;
}

/** Steps through the branches that part at one message. Leaving one withdraws its requests, so that is asked first. */
export function Versions({ conversation, fork: { messageId, branches, current } }) {
  const [wanted, setWanted] = useState(null);
  const element = useRef();
  // Pages of the other branch may have come above it.
  useLayoutEffect(() => {
    if (element.current.contains(document.activeElement)) element.current.scrollIntoView({ block: "nearest" });
  }, [current]);

  function open(branch) {
    setWanted(null);
    conversation.switchBranch(branch, messageId);
  }

  function step(icon, label, branch) {
    const canGo = branch !== undefined && !conversation.run;
    // Not `disabled`, which would drop the focus at the first and the last version.
    return html`
      <${IconButton}
        ...${{ icon, label }}
        kind="small"
        aria-disabled=${!canGo}
        onClick=${() => canGo && (conversation.asksAfter(messageId) ? setWanted(branch) : open(branch))}
      />
    `;
  }

  return html`
    <div class="versions" role="group" aria-label="Versions" ref=${element}>
      ${step("back", "Earlier version", branches[current - 1])}
      <span aria-live="polite">${current + 1} / ${branches.length}</span>
      ${step("chevron", "Later version", branches[current + 1])}
    </div>
    ${wanted !== null && html`<${Leaving} onLeave=${() => open(wanted)} onClose=${() => setWanted(null)} />`}
  `;
}

function Leaving({ onLeave, onClose }) {
  return html`
    <${Dialog} title="Leave this version?" onClose=${onClose}>
      <p>It is waiting for an answer. Opening another version withdraws that request, with anything typed in it.</p>
      <div class="buttons">
        <${Button} onClick=${onClose}>Stay<//>
        <${Button} kind="danger" onClick=${onLeave}>Withdraw and leave<//>
      </div>
    <//>
  `;
}
