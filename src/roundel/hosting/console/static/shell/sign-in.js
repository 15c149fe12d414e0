// Asks for a key: at the start, and again over the page when a token has expired.
import { Button, Dialog, Problem, submitted, useFocus } from "../ui/controls.js";
import { Icon, Logo } from "../ui/icons.js";
import { html } from "../view.js";

export function SignIn({ account }) {
  return html`
    <div class="sign-in">
      <${Logo} />
      <h1>Sign in to Roundel</h1>
      <p class="hint">Your key is kept until you close this tab.</p>
      <${KeyForm} account=${account} />
    </div>
  `;
}

/** The page stays as it is underneath, and whatever was refused goes on after the sign-in. */
export function Expiry({ account }) {
  if (!account.expiry) return null;
  const putOff = () => account.expiry && account.set({ expiry: "noticed", problem: null });
  const usesCookies = !account.visit.api.key;
  return html`
    <div class="banner" role="alert">
      <${Icon} name="clock" />
      <span>Your sign-in has expired. Your work is kept.</span>
      <${Button} onClick=${() => account.set({ expiry: "asking" })}>Sign in again<//>
    </div>
    ${
      account.expiry === "asking" &&
      html`
        <${Dialog} title="Sign in to go on" onClose=${putOff}>
          <p class="hint">Your key or token is no longer accepted.</p>
          <${KeyForm} account=${account}>
            <${Button} onClick=${putOff}>Not now<//>
            ${usesCookies && html`<${Button} onClick=${() => account.signIn(null)}>Try again<//>`}
          <//>
        <//>
      `
    }
  `;
}

function KeyForm({ account, children }) {
  const field = useFocus();
  const signIn = () => account.signIn(field.current.value.trim().replace(/^Bearer\s+/i, ""));
  // A header can carry only these characters.
  const rules = { required: true, pattern: "\\s*[ -~]+\\s*", title: "A key has only ASCII characters." };
  return html`
    <form class="key-form" onSubmit=${submitted(signIn)}>
      <label>
        API key or token
        <input ref=${field} type="password" autocomplete="off" ...${rules} />
      </label>
      <${Problem}>${account.problem}<//>
      <div class="buttons">
        ${children}
        <${Button} kind="primary" type="submit">Sign in<//>
      </div>
    </form>
  `;
}
