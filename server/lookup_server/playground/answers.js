// One answer's card: its coloured tokens and its figures.

const LEAST_TIMED_TOKENS = 16;
const fromTemplate = (selector) => $(selector).content.firstElementChild.cloneNode(true);
const topOfComposer = () => $("#composer").getBoundingClientRect().top;

function newCard(mode) {
  const card = fromTemplate("#card");
  card.dataset.mode = mode;
  if (!chosenModel()?.drafter) $(".with-drafter", card).remove();
  $("h2", card).textContent = mode === "off" ? "Speculation off" : `Speculation on (${mode})`;
  return card;
}

function tokenElement({ text, source }) {
  const span = document.createElement("span");
  span.textContent = text;
  if (source) span.dataset.source = span.title = source;
  return span;
}

// Scrolls down until its end is clear of the composer.
function reveal(target) {
  scrollBy(0, Math.max(0, target.getBoundingClientRect().bottom + 24 - topOfComposer()));
}

// Follows the end of the answer down the page, unless the reader has scrolled it out of view.
function appendTokens(answer, tokens) {
  const before = answer.getBoundingClientRect().bottom;
  const follows = before <= topOfComposer();
  answer.append(...tokens.map(tokenElement));
  if (follows && answer.getBoundingClientRect().bottom > before) reveal(answer);
}

// `onContent` gets the answer without its reasoning.
async function generate(card, request, signal, onContent) {
  const show = (selector, text) => { $(selector, card).textContent = text; };
  const body = { ...request, speculation: { mode: card.dataset.mode } };
  const sent = performance.now();
  let first, speed, finishReason, timed = 0;
  show(".state", "Running");
  const response = await call("v1/chat/completions", { method: "POST", body: JSON.stringify(body), signal });
  for await (const chunk of chunksOf(response)) {
    const now = performance.now(), [choice] = chunk.choices, tokens = chunk.usage.completion_tokens;
    if (!first) {
      first = { time: now, tokens };
      show(".first-token", `${Math.round(now - sent)} ms`);
    }
    if (choice) {
      appendTokens($(".answer", card), choice.token_sources ?? []);
      onContent(choice.delta?.content ?? "");
      finishReason ??= choice.finish_reason;
      if (tokens > first.tokens && now > first.time) {
        timed = tokens - first.tokens;
        speed = (1000 * timed) / (now - first.time);
        show(".speed", speed.toFixed(1));
      }
    } else {
      const figures = chunk.metrics.speculative_decoding, steps = figures.num_decode_steps;
      if (steps && $(".drafter-time", card)) show(".drafter-time", `${(1000 * figures.drafter_seconds_per_step).toFixed(1)} ms`);
      if (steps) show(".per-step", ((tokens - 1) / steps).toFixed(2));
      show(".state", `${tokens} token${tokens === 1 ? "" : "s"}${finishReason === "length" ? ", cut at the limit" : ""}`);
    }
  }
  card.dataset.finished = "";
  return { text: $(".answer", card).textContent, speed, timed };
}

function verdict(on, off) {
  const answers = on.text === off.text ? "The same answer" : "The answers differ";
  if (Math.min(on.timed, off.timed) < LEAST_TIMED_TOKENS) return `${answers}, too short to time.`;
  const ratio = (on.speed / off.speed).toFixed(2);
  const outcome = ratio < 1 ? "slower" : ratio > 1 ? "faster" : "no faster";
  return `${answers}, at ${ratio}× the tokens per second: ${outcome} with speculation.`;
}
