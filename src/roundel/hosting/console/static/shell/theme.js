// Light or dark: as the system prefers, unless the user has chosen the other.

export function applyTheme() {
  document.documentElement.style.colorScheme = localStorage["roundel.theme"] ?? "";
}

/** Switching back to what the system prefers means following the system again. */
export function switchTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const next = (localStorage["roundel.theme"] ?? system) === "dark" ? "light" : "dark";
  if (next === system) localStorage.removeItem("roundel.theme");
  else localStorage["roundel.theme"] = next;
  applyTheme();
}
