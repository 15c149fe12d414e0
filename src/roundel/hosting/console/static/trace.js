// What the inspector knows of one run. Times are milliseconds since it began, as the page saw them.

const MAX_EVENTS = 2000;

export class Trace {
  events = [];
  dropped = 0;
  spans = [];
  usage = [];
  outcome = null;
  duration = null;
  #began = performance.now();
  #open = new Map();
  #model = null;
  #idleSince = 0;

  constructor(runId, rejoined) {
    Object.assign(this, { runId, rejoined });
  }

  get now() {
    return this.duration ?? performance.now() - this.#began;
  }

  /** `nameOf` gives a call's tool by the call's id. */
  add(event, nameOf) {
    const at = this.now;
    if (this.events.push({ at, event }) > MAX_EVENTS) {
      this.events.shift();
      this.dropped++;
    }
    const [call, step, subagent] = [event.toolCallId, `step ${event.stepName}`, event.subagentRunId];
    if (!subagent && /^(TEXT_MESSAGE|REASONING|TOOL_CALL_(START|ARGS|END))/.test(event.type)) this.#heardModel();
    switch (event.type) {
      case "TOOL_CALL_END":
        return this.#begin(call, "tool", nameOf(call), at);
      case "TOOL_CALL_RESULT":
        // An approved call was made in an earlier run, and starts with this one.
        if (!this.#open.has(call)) this.#begin(call, "tool", nameOf(call), this.#idleSince);
        if (!subagent) [this.#model, this.#idleSince] = [null, at];
        return this.#end(call);
      case "STEP_STARTED":
        return this.#begin(step, "step", event.stepName, at);
      case "STEP_FINISHED":
        return this.#end(step);
      case "SUBAGENT_STARTED":
        return this.#begin(subagent, "step", event.name, at);
      case "SUBAGENT_FINISHED":
      case "SUBAGENT_ERROR":
        return this.#end(subagent);
      case "RUN_FINISHED":
      case "RUN_ERROR":
        this.usage = event.usage ?? [];
        return this.close(event.type === "RUN_ERROR" ? "error" : (event.outcome?.type ?? "success"));
    }
  }

  close(outcome) {
    this.duration = this.now;
    this.outcome ??= outcome;
    const note = this.outcome === "interrupt" ? "waiting" : "no result";
    for (const span of this.#open.values()) Object.assign(span, { end: this.duration, note });
    this.#open.clear();
  }

  /** AG-UI has no event for a model call. One lasts from the last result, or the start, to the end of its output. */
  #heardModel() {
    if (!this.#model) this.spans.push((this.#model = { kind: "model", name: "Model", start: this.#idleSince }));
    this.#model.end = this.now;
  }

  #begin(key, kind, name, start) {
    this.#open.set(key, { kind, name, start });
    this.spans.push(this.#open.get(key));
  }

  #end(key) {
    if (this.#open.has(key)) this.#open.get(key).end = this.now;
    this.#open.delete(key);
  }
}
