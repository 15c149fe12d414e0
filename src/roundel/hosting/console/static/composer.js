// Where a message is written and files are attached. An unsent text outlives a reload.
import { fill, h, unlessDoubleClick } from "./dom.js";
import { icon, iconButton } from "./icons.js";
import { readFile } from "./media.js";
import { contentOf, submitOnEnter } from "./messages.js";

export function composer(conversation, { settings: { bodyBytes }, caller }) {
  let files = [];
  const draftKey = () =>
    `roundel.draft ${JSON.stringify([caller, conversation.agent.path, conversation.stored && conversation.id])}`;
  const field = h("textarea", { rows: 1, dir: "auto", "aria-label": "Message", onkeydown: submitOnEnter });
  const picker = h("input", { type: "file", multiple: true, hidden: true, onchange: () => attach(picker.files) });
  const send = h("button.icon-button.primary", { title: "Send", "aria-label": "Send" }, icon("send"));
  const onStop = unlessDoubleClick(() => conversation.stop());
  const stop = iconButton("stop", "Stop", onStop, ".primary");
  const [chips, problem] = [h("div.files"), h("p.problem", { role: "alert" })];
  const row = h(
    "div.row",
    {},
    iconButton("attach", "Attach files", () => picker.click()),
    field,
    send,
    stop,
  );
  const element = h("form.composer", { onsubmit }, problem, chips, row, picker);

  field.value = sessionStorage.getItem(draftKey()) ?? "";
  field.oninput = () => write(field.value, files);
  field.onpaste = ({ clipboardData }) => attach(clipboardData.files);
  element.ondragover = (event) => event.preventDefault();
  element.ondrop = (event) => {
    if (event.dataTransfer.files.length) event.preventDefault();
    attach(event.dataTransfer.files);
  };

  function write(text, attached) {
    if (field.value !== text) field.value = text;
    if (text) sessionStorage.setItem(draftKey(), text);
    else sessionStorage.removeItem(draftKey());
    if (files !== attached) fill(chips, (files = attached).map(chip));
    update();
  }

  function chip(file) {
    const remove = () =>
      write(
        field.value,
        files.filter((each) => each !== file),
      );
    return h(
      "span.chip",
      {},
      icon("file"),
      h("span", {}, file.name),
      iconButton("close", `Remove ${file.name}`, remove),
    );
  }

  async function attach(chosen) {
    const room = bodyBytes * 0.74; // Base64 takes a third more
    const added = [...chosen];
    picker.value = "";
    fill(problem);
    for (const file of added) {
      try {
        if (files.reduce((sum, each) => sum + each.size, file.size) > room) {
          throw new Error(`A message can carry ${(room / 2 ** 20).toPrecision(3)} MB of files.`);
        }
        const part = await readFile(file);
        write(field.value, [...files, { name: file.name, size: file.size, part }]);
      } catch (error) {
        fill(problem, `${file.name} was not attached. ${error.message}`);
      }
    }
  }

  async function onsubmit(event) {
    event.preventDefault();
    if (send.disabled) return;
    const [text, attached] = [field.value, files];
    write("", []);
    fill(problem);
    const taken = await conversation.send(
      contentOf(
        text.trim(),
        attached.map((file) => file.part),
      ),
    );
    if (!taken) write([text, field.value].filter(Boolean).join("\n"), [...attached, ...files]);
  }

  function update() {
    const { run, interrupts, status, agent } = conversation;
    if (!run && document.activeElement === stop) field.focus();
    element.hidden = status === "missing" || status === "failed";
    [send.hidden, stop.hidden] = [Boolean(run), !run];
    stop.setAttribute("aria-disabled", Boolean(run?.stopping));
    send.disabled =
      Boolean(run) || status !== "ready" || interrupts.length > 0 || !(field.value.trim() || files.length);
    field.placeholder = interrupts.length && !run ? "Answer the request above" : `Message ${agent.name}`;
  }

  // On a touch screen, focus would cover the answer with a keyboard.
  const focus = () => matchMedia("(pointer: coarse)").matches || field.focus();
  return { element, update, focus };
}
