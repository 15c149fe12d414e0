// What users thought of answers, each beside its conversation.
import { go, linkTo } from "../state/address.js";
import { html } from "../view.js";
import { Conversation } from "./conversation.js";
import { moment } from "./format.js";
import { Choice, Paged, Row, Split, Whose } from "./parts.js";
import { usePages } from "./reading.js";

const RATINGS = { "": "All", down: "Bad", up: "Good" };

export function Feedback({ admin, address }) {
  const rating = Object.hasOwn(RATINGS, address.get("rating")) ? address.get("rating") : "";
  const pages = usePages(admin, "/feedback", { rating: rating || null });
  const here = { office: "feedback", rating };
  const key = address.get("key");
  const message = address.get("message");
  const isOpen = (each) => each.threadKey === key && each.messageId === message;

  const row = (each) => html`
    <${Row}
      key="${each.threadKey} ${each.messageId} ${each.by.user}"
      href=${linkTo({ ...here, key: each.threadKey, message: each.messageId })}
      isOpen=${isOpen(each)}
      title=${each.comment || "No comment"}
      time=${each.givenAt}
    >
      <${Whose} admin=${admin} owner=${each.by} agent=${each.agent} />
      <${RatingBadge} rating=${each.rating} />
    <//>
  `;
  const given = pages.items?.filter(isOpen) ?? [];
  const open =
    key &&
    html`
      <${Conversation} key="${key} ${message}" admin=${admin} threadKey=${key} marked=${message} back=${linkTo(here)}>
        ${given.length > 0 && html`
          <div class="pinned">
            ${given.map((each) => html`<${Rating} feedback=${each} />`)}
          </div>
        `}
      <//>
    `;
  return html`
    <${Split} open=${open} hint="Choose a rating to see the answer that it was given for.">
      <div class="toolbar">
        <${Choice}
          label="Rating"
          options=${RATINGS}
          value=${rating}
          onChange=${(each) => go({ ...here, rating: each })}
        />
      </div>
      <div class="rows">
        <${Paged} pages=${pages} none="There are no such ratings.">
          ${(ratings) => html`<ul>${ratings.map(row)}</ul>`}
        <//>
      </div>
    <//>
  `;
}

function RatingBadge({ rating }) {
  return html`<span class="badge ${rating === "up" ? "good" : "bad"}">${RATINGS[rating]}</span>`;
}

function Rating({ feedback }) {
  const { by, comment, givenAt, runId, threadKey } = feedback;
  return html`
    <div class="note-card">
      <header>
        <${RatingBadge} rating=${feedback.rating} />
        <span class="hint"><bdi>${by.user}</bdi>, ${moment(givenAt)}</span>
        ${runId && html`<a href=${linkTo({ office: "runs", key: threadKey, run: runId })}>Its trace</a>`}
      </header>
      ${comment && html`<p dir="auto">${comment}</p>`}
    </div>
  `;
}
