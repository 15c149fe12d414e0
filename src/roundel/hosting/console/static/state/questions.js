// What a paused run asks, and what became of the answers.

// A workflow asks again with these words after its question.
const NOT_VALID = "\n\nThat answer is not valid: ";

/** A request's message as `{question, problem}`. The problem is what was wrong with the last answer. */
export function partsOfQuestion(message) {
  const place = message.lastIndexOf(NOT_VALID);
  if (place < 0) return { question: message, problem: null };
  return { question: message.slice(0, place), problem: message.slice(place).trim() };
}

/** Whether `later` asks for the same as `earlier`, whose answer was not valid. */
export function asksAgain(later, earlier) {
  const { question, problem } = partsOfQuestion(later.message);
  return problem !== null && later.id !== earlier.id && question === partsOfQuestion(earlier.message).question;
}

/** Forget what was typed for the requests that are closed, unless one is asked again. */
export function carryOverAnswers(draft, before, now) {
  const closed = before.filter((old) => !now.some(({ id }) => id === old.id));
  const answers = now.map((open) => {
    const source = closed.find((old) => asksAgain(open, old)) ?? open;
    return [open.id, draft.get("answers", source.id)];
  });
  draft.set({ answers: Object.fromEntries(answers.filter(([, typed]) => typed)) });
}

/** What to tell the user if the answer that this run carried made no difference. Null if it counted. */
export function whyIgnored(run, answered) {
  const [entry] = run?.input?.resume ?? [];
  const counted = answered.find(({ id }) => id === entry?.interruptId);
  if (!counted || counted.runId === run.id) return null;
  if ("value" in counted) return "Your answer came too late: this question had already been answered.";
  const saidYes = entry.status === "resolved" && entry.payload?.approved !== false;
  if (saidYes === counted.approved) return null;
  return counted.approved
    ? "Your refusal came too late: this had already been approved."
    : "Your answer came too late: this had already been refused.";
}
