// The turns so far, and running the next one.

const randomWords = (count) => crypto.getRandomValues(new Uint32Array(count));
const newSalt = () => randomWords(4).join("-");
const turns = []; // those that have an answer: { text, pictures, answer }
let salt = newSalt(); // A follow-up shares it with the turn before, and so reuses its prompt and pictures.
let running = null;
let runsStarted = 0;

function userMessage({ text, pictures }) {
  const parts = pictures.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  if (text) parts.push({ type: "text", text });
  return { role: "user", content: pictures.length ? parts : text };
}

function requestFor(message) {
  const system = $("#system").value;
  const prediction = $("#prediction").value;
  return {
    model: chosenModel()?.id,
    messages: [
      ...(system.trim() ? [{ role: "system", content: system }] : []),
      ...turns.flatMap((turn) => [userMessage(turn), { role: "assistant", content: turn.answer }]),
      userMessage(message),
    ],
    temperature: $("#temperature").valueAsNumber,
    max_tokens: $("#max-tokens").valueAsNumber,
    seed: randomWords(1)[0],
    ...(prediction && usesPrediction() && { prediction: { type: "content", content: prediction } }),
    stream: true,
    stream_options: { include_usage: true, continuous_usage_stats: true },
    return_token_sources: true,
  };
}

function showTurn(message, cards) {
  const view = fromTemplate("#turn");
  $(".pictures", view).append(...message.pictures.map(pictureElement));
  $(".question", view).textContent = message.text;
  $(".answered-by", view).textContent = chosenModel()?.id ?? "";
  $(".answered-by", view).hidden = models.length < 2;
  $(".runs", view).append(...cards);
  $(".edit", view).addEventListener("click", editLastTurn);
  removeUnanswered();
  return $("#turns").appendChild(view);
}

function removeUnanswered() {
  $(".turn[data-unanswered]")?.remove();
}

function setRunning(controller) {
  running = controller;
  // A button that is really disabled would lose the keyboard's focus.
  $("#run").ariaDisabled = $("#compare").ariaDisabled = String(Boolean(running));
  if (!running && document.activeElement === $("#stop")) $("#run").focus();
  $("#stop").disabled = !running;
  for (const button of document.querySelectorAll(".edit")) button.disabled = Boolean(running);
}

// The conversation goes on from the first card's answer. A message that gets none returns to the composer.
async function runTurn(message, modes, signal) {
  const request = requestFor(message);
  const cards = modes.map(newCard);
  const view = showTurn(message, cards);
  const turn = { ...message, answer: "" };
  const results = [];
  $(".edit", view).disabled = true;
  // With a salt that has been used, one side of a comparison would have the prefix cache and the history to help it.
  if (cards.length > 1) salt = newSalt();
  try {
    // One at a time: two requests at once would share every step.
    for (const card of cards) {
      const isFirst = card === cards[0];
      const keep = (content) => { if (isFirst) turn.answer += content; };
      $(".answer", card).scrollIntoView({ block: "nearest" });
      reveal($(".answer", card));
      results.push(await generate(card, { ...request, cache_salt: isFirst ? salt : newSalt() }, signal, keep));
    }
    if (results.length === 2) {
      $(".verdict", view).textContent = verdict(...results);
      reveal($(".verdict", view));
    }
  } finally {
    for (const card of cards.slice(results.length)) {
      const state = $(".state", card);
      state.textContent = signal.aborted ? "Stopped" : state.textContent === "Running" ? "Failed" : "Not run";
    }
    if (!results.length && !$(".answer", cards[0]).textContent) {
      view.dataset.unanswered = "";
      if (turns.length) view.remove();
      putBack(message);
    } else if (view.isConnected) {
      turns.push(turn);
    }
  }
}

async function run(modes) {
  if (running) return;
  showError(null);
  setRunning(new AbortController());
  runsStarted++;
  try {
    await attaching;
    await runTurn(takeMessage(), modes, running.signal);
  } catch (error) {
    if (!running.signal.aborted) showError(error);
    if (error instanceof LoadingError) checkModels();
  } finally {
    setRunning(null);
  }
}

function editLastTurn() {
  putBack(turns.pop());
  $("#turns").lastElementChild.remove();
  salt = newSalt(); // or the next answer would be drafted from the one that was taken back
  $("#prompt").focus();
}

function newChat() {
  running?.abort();
  turns.length = 0;
  salt = newSalt();
  $("#turns").replaceChildren();
  showError(null);
  $("#prompt").focus();
}

$("#form").addEventListener("invalid", () => showError(null), { capture: true }); // The browser shows its own.
$("#form").addEventListener("submit", (event) => {
  event.preventDefault();
  run(event.submitter === $("#compare") ? [$("#mode").value, "off"] : [$("#mode").value]);
});
$("#stop").addEventListener("click", () => running.abort());
$("#new-chat").addEventListener("click", newChat);
showWhatIsSent();
checkModels();
