// The server's models, and the one that answers.

const DRAFTER_MODES = ["lookup", "drafter"].map((mode) => new Option(mode));
const OTHER_TASKS = { embed: "embeddings only", rerank: "reranking only" };
let models = [];
let modelChecks = 0;

const chosenModel = () => models.find((model) => model.id === $("#models").value);
const canChat = (model) => !(model.task in OTHER_TASKS);

function modelOption(model) {
  const notes = [OTHER_TASKS[model.task], model.parent && `adapter of ${model.parent}`, model.sees_images && "sees pictures"];
  const note = notes.filter(Boolean).join(", ");
  return element("option", { value: model.id, textContent: note ? `${model.id} (${note})` : model.id, disabled: !canChat(model) });
}

function showChosenModel() {
  const model = chosenModel();
  const drafter = model?.drafter;
  if (!drafter) DRAFTER_MODES.forEach((option) => option.remove());
  else if (!DRAFTER_MODES[0].isConnected) $("#mode").options[0].after(...DRAFTER_MODES);
  $("#drafter").textContent = drafter ? `drafter: ${drafter.name} (${drafter.kind})` : "";
  $("#model").textContent = model ? modelOption(model).textContent : "";
  $("#attach").hidden = !model?.sees_images;
  showWhatIsSent();
}

function showModels(listed) {
  const chosen = $("#models").value;
  models = listed.filter((model) => model.parent || (model.root ?? model.id) === model.id); // not the aliases
  $("#models").replaceChildren(...models.map(modelOption));
  $("#models").value = (models.find((model) => model.id === chosen) ?? models.find(canChat) ?? models[0]).id;
  $("#models").hidden = models.length < 2;
  $("#model").hidden = !$("#models").hidden;
  showChosenModel();
}

// Asks again every second while the server loads. Its outcome never replaces that of a later check or run.
async function checkModels() {
  const check = ++modelChecks;
  let loading = false;
  do {
    const runsBefore = runsStarted;
    const { data, error } = await call("v1/models")
      .then((response) => response.json())
      .catch((error) => ({ error }));
    if (check !== modelChecks) return;
    if (data) showModels(data);
    loading = error instanceof LoadingError || (loading && error instanceof UnreachableError);
    const newest = !running && runsBefore === runsStarted;
    const mayReplace = $("#error").hasAttribute("data-access") || !$("#error").textContent;
    if (newest && mayReplace) showError(error);
    if (loading) await new Promise((resolve) => setTimeout(resolve, 1000));
  } while (loading);
}

$("#models").addEventListener("change", showChosenModel);
$("#key").addEventListener("change", checkModels);
