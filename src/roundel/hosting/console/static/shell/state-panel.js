// Shows the shared state, and lets the user change it for the next run.
import { parseJson } from "../api.js";
import { StateConflict } from "../chat/notes.js";
import { Button, Empty, Problem, submitted, useFocus } from "../ui/controls.js";
import { html, useLayoutEffect, useRef, useState, useStore } from "../view.js";

const indented = (value) => JSON.stringify(value, null, 2);

export function StatePanel({ conversation }) {
  const draft = useStore(conversation.draft);
  const panel = useRef();
  const wasEditing = useRef(false);
  const isEditing = Boolean(draft.stateEditor);
  useLayoutEffect(() => {
    if (wasEditing.current && !isEditing) panel.current.querySelector(".edit").focus();
    wasEditing.current = isEditing;
  }, [isEditing]);
  const content = isEditing ? html`<${Editor} draft=${draft} />` : html`<${State} conversation=${conversation} />`;
  return html`<div class="state" ref=${panel}>${content}</div>`;
}

function State({ conversation }) {
  const { draft, state, editedState } = conversation;
  const text = indented(editedState?.value ?? state);
  const edit = html`
    <${Button} kind="edit" onClick=${() => draft.set({ stateEditor: { base: state, text } })}>Edit<//>
  `;
  if (text === "{}") {
    return html`
      <${Empty} title="No shared state" hint="Tools share JSON with the page through ctx.state.">${edit}<//>
    `;
  }
  const hint = editedState
    ? "Your edit goes with the next message."
    : "Shared between this page and the agent's tools.";
  return html`
    ${
      editedState?.conflicts.length
        ? html`<${StateConflict} conversation=${conversation} />`
        : html`<p class="hint">${hint}</p>`
    }
    <pre>${text}</pre>
    <div class="buttons">
      ${editedState && html`<${Button} onClick=${() => draft.set({ stateEdit: null })}>Discard<//>`}${edit}
    </div>
  `;
}

function Editor({ draft }) {
  const { base, text } = draft.stateEditor;
  const [problem, setProblem] = useState(null);

  function save() {
    let value;
    try {
      value = parseJson(text);
    } catch (error) {
      return setProblem(`This is not valid JSON: ${error.message}`);
    }
    if (value === null || indented(value) === "{}") {
      setProblem("The host takes an empty state for no change. Keep at least one key.");
    } else {
      draft.set({ stateEdit: { base, value }, stateEditor: null });
    }
  }

  return html`
    <form onSubmit=${submitted(save)}>
      <textarea
        class="json"
        ref=${useFocus()}
        rows="12"
        spellcheck=${false}
        aria-label="State as JSON"
        value=${text}
        onInput=${({ target }) => draft.set({ stateEditor: { base, text: target.value } })}
      />
      <${Problem}>${problem}<//>
      <div class="buttons">
        <${Button} onClick=${() => draft.set({ stateEditor: null })}>Cancel<//>
        <${Button} kind="primary" type="submit">Save<//>
      </div>
    </form>
  `;
}
