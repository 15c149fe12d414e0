// One agent's conversations, newest first.
import { threadsUrl } from "./api.js";
import { arrange, button, fill, h, keyed } from "./dom.js";
import { iconButton } from "./icons.js";

export const titleOf = (thread) => thread.title || "Untitled";

/** `linkTo(id)` is a thread's address. `onLoaded` and `onDeleted(id)` report back. */
export function threadList(api, agent, { linkTo, onLoaded, onDeleted }) {
  const [list, footer] = [h("ul"), h("div.list-footer", {}, h("p.hint", {}, "Loading…"))];
  const heading = h(
    "div.list-heading",
    {},
    h("h2", {}, "Conversations"),
    iconButton("reload", "Reload the list", () => load()),
  );
  const element = h("nav.threads", { "aria-label": "Conversations" }, heading, h("div.list", {}, list, footer));
  const rows = keyed();
  let [threads, current, latest] = [[], null, 0];

  /** The first page, or with a cursor one more. */
  async function load(cursor) {
    const request = ++latest;
    try {
      const page = await api.get(threadsUrl(agent) + (cursor ? `?cursor=${encodeURIComponent(cursor)}` : ""));
      if (request !== latest) return;
      threads = [...new Map([...(cursor ? threads : []), ...page.threads].map((each) => [each.id, each])).values()];
      const none = !threads.length && h("p.hint", {}, "Your conversations will be kept here.");
      fill(footer, none, page.next && button("Show older", () => load(page.next)));
      select(current);
      onLoaded();
    } catch (error) {
      if (request === latest) fill(footer, h("p.problem", { role: "alert" }, error.message));
    }
  }

  function select(id) {
    current = id;
    const drawn = rows(threads.map((thread) => [`${thread.updatedAt} ${thread.id}`, () => row(thread)]));
    drawn.forEach((each, index) => each.firstChild.setAttribute("aria-current", threads[index].id === id));
    arrange(list, drawn);
  }

  function row(thread) {
    const title = titleOf(thread);
    const time = h("time", { dateTime: thread.updatedAt }, when(new Date(thread.updatedAt)));
    const link = h("a", { href: linkTo(thread.id), title }, h("span", { dir: "auto" }, title), time);
    return h(
      "li",
      {},
      link,
      iconButton("trash", `Delete ${title}`, () => confirmDeletion(thread)),
    );
  }

  function confirmDeletion(thread) {
    const problem = h("p.problem", { role: "alert" });
    const remove = async () => {
      try {
        await api.request("DELETE", threadsUrl(agent, thread.id));
      } catch (error) {
        return fill(problem, error.message);
      }
      dialog.close();
      onDeleted(thread.id);
      load();
    };
    const dialog = h(
      "dialog",
      { "aria-label": "Delete this conversation?", onclose: () => dialog.remove() },
      h("h2", {}, "Delete this conversation?"),
      h("p", {}, `“${titleOf(thread)}” will be gone for good.`),
      problem,
      h(
        "div.buttons",
        {},
        button("Cancel", () => dialog.close()),
        button("Delete", remove, ".danger"),
      ),
    );
    element.closest(".workspace").append(dialog); // so that it goes when the caller does
    dialog.showModal();
  }

  load();
  return { element, select, reload: () => load(), find: (id) => threads.find((thread) => thread.id === id) };
}

function when(date) {
  const today = date.toDateString() === new Date().toDateString();
  return date.toLocaleString([], today ? { timeStyle: "short" } : { month: "short", day: "numeric" });
}
