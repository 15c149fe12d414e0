// Who the user is: the sign-in form, the demo's tenant switch, and the foot of the sidebar.
import { h, logo } from "./dom.js";
import { iconButton } from "./icons.js";

export function signInForm(problem, onKey) {
  // A header can carry only these characters.
  const rules = { required: true, pattern: "\\s*[ -~]+\\s*", title: "A key has only ASCII characters." };
  const field = h("input", { type: "password", autocomplete: "off", ...rules });
  const onsubmit = (event) => {
    event.preventDefault();
    onKey(field.value.trim().replace(/^Bearer\s+/i, ""));
  };
  return h(
    "form.sign-in",
    { onsubmit },
    logo(),
    h("h1", {}, "Sign in to Roundel"),
    h("p.hint", {}, "Your key is kept until you close this tab."),
    h("label", {}, "API key or token", field),
    h("p.problem", { role: "alert" }, problem),
    h("button.button.primary", {}, "Sign in"),
  );
}

/** `keys` has `[label, key]` pairs. */
export function tenantSwitch(keys, current, onKey) {
  const buttons = keys.map(([label, key]) =>
    h(
      "button",
      { type: "button", "aria-pressed": key === current, onclick: () => key === current || onKey(key) },
      label,
    ),
  );
  return h("fieldset.tenants", {}, h("legend", {}, "Tenant"), h("div.segments", {}, buttons));
}

export function accountBar({ user, tenant }, onSignOut) {
  const name = String(user);
  return h(
    "div.account",
    {},
    h("span.avatar", { "aria-hidden": true }, [...name][0]),
    h("span.who", {}, h("strong", { title: name }, name), tenant && h("span.hint", {}, tenant)),
    iconButton("theme", "Switch between light and dark", switchTheme),
    onSignOut && iconButton("leave", "Sign out", onSignOut),
  );
}

export function applyTheme() {
  document.documentElement.style.colorScheme = localStorage["roundel.theme"] ?? "";
}

/** Switching back to what the system prefers means following the system again. */
function switchTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const next = (localStorage["roundel.theme"] ?? system) === "dark" ? "light" : "dark";
  if (next === system) localStorage.removeItem("roundel.theme");
  else localStorage["roundel.theme"] = next;
  applyTheme();
}
