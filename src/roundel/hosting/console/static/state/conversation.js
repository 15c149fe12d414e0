// A thread that is open on the page: it starts and follows runs, and keeps up with whatever happens elsewhere.
import { newId, pauseAfter } from "../api.js";
import { carryOverAnswers } from "./questions.js";
import { isNotice, Run, tellsOfDelay } from "./run.js";
import { merged } from "./shared-state.js";
import { Thread } from "./thread.js";
import { beginsTurn, contentOf, fileNamesOf } from "./transcript.js";
import { Watcher } from "./watcher.js";

const MAX_RUNS = 20;
const STOP_GRACE_MS = 2000;

export class Conversation extends Thread {
  /** The run that is being followed, and those that the page has seen. */
  run = null;
  runs = [];
  /** How the last run ended: `{id, status, code, message}`, any answer that it `brokeOff`, and `isGivenBack`. */
  ending = null;
  /** Why the page's own last request failed: `{message, retry}`. If it may have arrived, also `{runId, sent}`. */
  problem = null;
  notices = [];
  /** The ids of the calls for which nobody was being asked, when the thread was last read at rest. */
  notAwaited = new Set();
  #left = new AbortController();
  #watcher;
  #reading = null;
  #lastRead = null;
  #forksMayDiffer = true;
  /** The message that reads must go back to, until one has found the other branch. */
  #keptId = null;

  /** `onSend` is called when a message is sent, and `onSaved` when the list of threads may be out of date. */
  constructor(api, agent, id, { draft, isStored, onSend, onSaved }) {
    super(api, agent, id);
    Object.assign(this, { draft, isStored, onSend, onSaved });
    /** "loading", "ready", "missing" or "failed". */
    this.status = isStored ? "loading" : "ready";
    this.#watcher = new Watcher(api, this.url("events"), () => this.refresh(), this.#left.signal);
  }

  open() {
    if (this.isStored) this.refresh();
  }

  /** A live run goes on without the page. */
  leave() {
    this.#left.abort();
  }

  /** The message that was sent, for as long as the transcript lacks it. */
  get unsent() {
    const message = this.draft.outgoing?.message;
    return message && !this.transcript.byId.has(message.id) ? message : null;
  }

  get canSend() {
    const { text, files } = this.draft;
    const isFree = this.status === "ready" && !this.run && !this.unsent && !this.interrupts.length;
    return isFree && Boolean(text.trim() || files.length) && files.every((file) => file.part);
  }

  /** The open requests, without the one whose answer is being carried out. */
  get unanswered() {
    const isTaken = this.run && this.run.phase !== "sending";
    const answeredId = isTaken && this.run.input?.resume?.[0].interruptId;
    return this.interrupts.filter(({ id }) => id !== answeredId);
  }

  /** Whether the last run asked for something, which was withdrawn when another branch was opened. */
  get isWithdrawn() {
    const lastRun = this.#lastRead?.lastRun;
    return Boolean(lastRun?.withdrawn) && lastRun.id === this.ending?.id;
  }

  /** The user's edit of the state, joined with what runs have changed since: `{value, conflicts}`, or null. */
  get editedState() {
    const { stateEdit } = this.draft;
    return stateEdit && merged(stateEdit.base, stateEdit.value, this.state);
  }

  /** Send what is in the message box. The host has the history, so only what is new goes with a run. */
  send() {
    if (!this.canSend) return;
    const { text, files } = this.draft;
    const media = files.map((file) => file.part);
    this.draft.set({ text: "", files: [], problems: [] });
    this.sendContent(contentOf(text.trim(), media));
  }

  sendContent(content) {
    const message = { id: newId(), role: "user", content };
    this.draft.set({ outgoing: { runId: newId(), message }, isNew: !this.isStored });
    this.onSend();
    this.#sendOutgoing({ isRepeat: false });
  }

  /** The host never runs one id twice, so this is safe however far an earlier try came. */
  sendAgain() {
    this.#sendOutgoing({ isRepeat: true });
  }

  #sendOutgoing({ isRepeat }) {
    const { runId, message } = this.draft.outgoing;
    const run = new Run(runId, { messages: [message] });
    run.isRepeat = isRepeat;
    this.#start(run, () => this.transcript.add(message));
  }

  /** Answer a user's message again, on a new branch. With other content, that is an edit. */
  redo(id, content) {
    const message = { id, role: "user", content };
    const run = new Run(newId(), { messages: [message] });
    this.#start(run, () => {
      this.#forksMayDiffer = true;
      this.interrupts = [];
      this.transcript.replace([...(this.transcript.before(id) ?? []), message]);
      this.answered = this.answered.filter(({ after }) => after !== id);
      this.draft.markEditSent(message, run.id);
    });
  }

  answer(interruptId, status, payload) {
    this.#start(new Run(newId(), { messages: [], resume: [{ interruptId, status, payload }] }));
  }

  /** A request with nothing new makes the host go on from the last step that it saved. */
  goOn() {
    const last = this.runs.at(-1);
    const resume = last?.id === this.ending?.id ? last?.input?.resume : undefined;
    this.#start(new Run(newId(), { messages: [], resume }));
  }

  stop() {
    const { run } = this;
    if (!run || run.isStopping) return;
    run.isStopping = true;
    this.set();
    if (run.phase !== "sending") this.#cancel(run);
    else setTimeout(() => run.phase === "sending" && run.sending.abort(), STOP_GRACE_MS);
  }

  /** `forkId` is the message at which the branches part. It stays on the page, however long the other branch is. */
  async switchBranch(branch, forkId) {
    const shared = this.sharedAt(forkId);
    this.#keptId = shared.at(-1)?.id ?? forkId;
    try {
      await this.api.request("POST", this.url("branches", branch));
      this.#forksMayDiffer = true;
      this.set({ problem: null, notices: [] });
    } catch (error) {
      this.set({ problem: { message: `That version was not opened. ${error.message}` } });
    }
    await this.refresh();
  }

  async rename(title) {
    await this.api.request("PATCH", this.url(), { body: { title } });
    this.set({ title });
    this.onSaved();
    await this.refresh();
  }

  /** Read the thread, and join its run if it has one. Only the latest read counts, and none during a run. */
  async refresh() {
    if (this.run || this.#left.signal.aborted) return;
    const reading = Symbol();
    this.#reading = reading;
    const read = await this.readEnd(this.#left.signal, this.#keptId).catch((error) => error);
    if (this.#reading !== reading || this.#left.signal.aborted) return;
    if (read instanceof Error) this.#readFailed(read);
    else this.#takeIn(read);
    if (this.status === "ready" && !this.run) this.#watcher.start();
  }

  #takeIn(read) {
    const last = this.#lastRead;
    this.#lastRead = read;
    const hasNews = last?.lastRun?.id !== read.lastRun?.id;
    if (hasNews) this.#keptId = null;
    // A run that failed before it stored anything is known only to this page.
    if (hasNews && read.lastRun?.id !== this.ending?.id) {
      this.ending = read.lastRun;
      this.notices = [];
      this.#forksMayDiffer = true;
    }
    if (this.problem?.isOfReading) this.problem = null;
    Object.assign(this, { status: "ready", isStored: true });
    this.takeIn(read);
    if (!read.activeRunId) this.notAwaited = this.#callsNotAwaited();
    this.draft.set({ isNew: false });
    this.#settleDraft(read.activeRunId);
    if (last && hasNews) this.onSaved();
    if (!last) this.readRatings(this.#left.signal).catch(() => {}); // a store need not keep any
    if (this.#forksMayDiffer) {
      this.#forksMayDiffer = false;
      this.readForks(this.#left.signal).catch(() => (this.#forksMayDiffer = true));
    }
    if (read.activeRunId) this.#follow(this.#begin(new Run(read.activeRunId)));
  }

  #callsNotAwaited() {
    const { calls } = this.transcript;
    const awaited = this.waiting.map(({ toolCallId }) => toolCallId);
    // One that is not here may be a subagent's, inside any of these.
    if (!awaited.every((id) => calls.has(id))) return new Set();
    return new Set([...calls.keys()].filter((id) => !awaited.includes(id)));
  }

  #readFailed(error) {
    if (error.status !== 404) {
      const problem = { message: error.message, retry: () => this.refresh(), isOfReading: true };
      this.set({ status: this.status === "ready" ? "ready" : "failed", problem: this.problem ?? problem });
    } else if (this.draft.isNew && this.ending?.code !== "lease_lost") {
      this.set({ status: "ready", isStored: false });
      this.transcript.replace([]);
      this.#settleDraft(null);
    } else {
      this.set({ status: "missing" });
      this.draft.set({ isNew: false });
      this.#watcher.stop();
      this.onSaved();
    }
  }

  #settleDraft(activeRunId) {
    const { draft, transcript, ending } = this;
    if (draft.outgoing?.runId === activeRunId) transcript.add(draft.outgoing.message);
    // Whatever kept the page from knowing of its arrival no longer matters.
    const doubted = this.problem?.runId;
    if (doubted && [activeRunId, ending?.id].includes(doubted)) {
      if (this.problem.sent) draft.markEditSent(this.problem.sent, doubted);
      this.problem = null;
    }
    if (draft.outgoing && !this.unsent) this.problem = null;
    if (!activeRunId && draft.settle(transcript, ending)) ending.isGivenBack = true;
    this.set();
  }

  /** `onTaken` shows what the request changes, once the host has taken it. */
  async #start(run, onTaken) {
    if (this.run) return;
    const { stateEdit } = this.draft;
    const edited = this.editedState;
    const state = edited?.conflicts.length === 0 ? edited.value : undefined;
    const body = { threadId: this.id, runId: run.id, protocolVersion: "1.0", state, ...run.input };
    // Leaving does not abort this request: nobody would know whether the host had taken it.
    const options = { body, headers: { "X-Roundel-Detach": "true" }, signal: run.sending.signal };
    this.#begin(run);
    this.set({ problem: null });
    const response = await this.api.request("POST", this.agent.url, options).catch((error) => error);
    if (response instanceof Error) return this.#notTaken(run, response);
    onTaken?.();
    if (state !== undefined) this.state = state;
    if (state !== undefined && stateEdit === this.draft.stateEdit) this.draft.set({ stateEdit: null });
    this.isStored = true;
    this.onSaved();
    if (run.isStopping) this.#cancel(run);
    this.#follow(run, response);
  }

  #notTaken(run, error) {
    // Without an answer of the host's own, it may have arrived. So may an earlier try.
    const mayHaveArrived = !error.code || run.isRepeat;
    if (!mayHaveArrived && this.draft.outgoing?.runId === run.id) this.draft.takeBack();
    const problem = { message: whyNotTaken(run, error) };
    if (mayHaveArrived) Object.assign(problem, { runId: run.id, sent: run.input.messages[0] });
    this.set({ run: null, runs: this.runs.filter((each) => each !== run), problem });
    this.refresh();
  }

  async #cancel(run) {
    try {
      await this.api.request("POST", this.url("runs", run.id, "cancel"));
    } catch (error) {
      run.isStopping = false;
      this.set({ problem: { message: `The answer was not stopped. ${error.message}` } });
    }
  }

  #begin(run) {
    this.#reading = null;
    this.#watcher.stop();
    this.set({ run, runs: [...this.runs.slice(1 - MAX_RUNS), run], notices: [] });
    return run;
  }

  async #follow(run, response) {
    const { signal } = this.#left;
    const url = this.url("runs", run.id, "events");
    const onEvent = (event) => this.#apply(event, run);
    const onBreak = () => this.set();
    run.phase = "live";
    this.set({ ending: null });
    try {
      await run.listen(this.api, url, { response, signal, onEvent, onBreak });
      this.#end(run);
    } catch (error) {
      const problem = { message: error.message, retry: () => this.refresh(), isOfReading: true };
      this.set({ run: null, problem });
      await pauseAfter(1); // or a run that cannot be joined would be tried without end
    }
    if (!run.input) this.#forksMayDiffer = true;
    this.refresh();
  }

  #end(run) {
    const { ending, end } = run;
    const last = this.transcript.messages.at(-1);
    if (ending.status === "failed" && last?.role === "assistant" && last.content) ending.brokeOff = last;
    const interrupts = ending.status === "finished" ? (end.outcome?.interrupts ?? []) : this.interrupts;
    carryOverAnswers(this.draft, this.interrupts, interrupts);
    this.set({ run: null, ending, interrupts });
    this.onSaved();
  }

  #apply(event, run) {
    this.apply(event);
    if (isNotice(event) && !tellsOfDelay(event)) this.#notice(event.value);
    // The agent answers only once staff have handed back, which the page may not have heard.
    if (run.input && event.type === "TEXT_MESSAGE_START") this.takenOverBy = null;
    // The host names a thread when it first saves it, which is after it has taken the request.
    if (!this.title && run.events.length === 2) this.onSaved();
  }

  #notice(notice) {
    const turn = this.transcript.messages.findLast(beginsTurn);
    if (notice.code === "part_skipped" && turn) {
      const earlier = this.draft.get("skipped", turn.id) ?? [];
      const others = earlier.filter(({ words }) => words !== notice.message);
      this.draft.put("skipped", turn.id, [...others, { words: notice.message, files: fileNamesOf(turn.content) }]);
    } else {
      this.notices = [...this.notices, notice];
    }
  }
}

function whyNotTaken(run, error) {
  if (run.sending.signal.aborted) return "You stopped it while it was being sent.";
  if (error.code === "thread_busy") return "That was not sent, because this conversation was busy with another turn.";
  return error.message;
}
