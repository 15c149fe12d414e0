// A remark of the page's own, among the messages.
import { Icon } from "../ui/icons.js";
import { html } from "../view.js";

/** `tone` is "warn" or nothing. */
export function Note({ tone = "", icon = tone ? "alert" : "info", role, children }) {
  return html`
    <div class="note ${tone}" role=${role}>
      <${Icon} name=${icon} />
      <div>${children}</div>
    </div>
  `;
}
