// The message that is being written, the examples, and the settings that go with it.

const EXAMPLES = {
  "Code edit": `def total(items, tax_rate):
    subtotal = sum(item.price * item.quantity for item in items)
    if subtotal > FREE_SHIPPING_LIMIT:
        return round(subtotal * (1 + tax_rate), 2)
    return round(subtotal * (1 + tax_rate) + SHIPPING_FEE, 2)

Add type hints to this function. Reply with the code only.`,
  "Summary": `Summarize this notice in two sentences.

The Harbour Street bridge will be closed to cars from 3 March to 28 April while its deck is replaced. \
People on foot and cyclists can still cross on the east side. Bus routes 12 and 40 will run through \
Mill Road, which adds about ten minutes to each trip. The ferry between the North Quay and the Old Market \
will be free of charge until the bridge reopens.`,
  "Extraction": `List each order in this log as JSON, with the keys id, product and city.

Order A-10442: stainless steel water bottle, shipped to Rotterdam.
Order A-10457: wireless mechanical keyboard, shipped to Valparaiso.
Order A-10463: adjustable standing desk, shipped to Christchurch.`,
};

const replaced = []; // the user's prompts and predictions that examples have replaced, the newest last
const usesPrediction = () => ["auto", "lookup"].includes($("#mode").value);

function hasOwnText() {
  const prompt = $("#prompt").value;
  return Boolean($("#prediction").value.trim() || (prompt.trim() && !Object.values(EXAMPLES).includes(prompt)));
}

// Restoring is offered only while it would overwrite nothing of the user's.
function showUndo() {
  $("#undo").hidden = !replaced.length || hasOwnText();
}

// These sections may be closed.
function showWhatIsSent() {
  const use = usesPrediction() ? "(will be sent)" : "(not sent: this mode doesn't use it)";
  $("#prediction-use").textContent = $("#prediction").value ? use : "";
  $("#system-use").textContent = $("#system").value.trim() ? "(in use)" : "";
}

function fill(prompt, prediction) {
  $("#prompt").value = prompt;
  $("#prediction").value = prediction;
  showWhatIsSent();
  showUndo();
}

// Empties the composer.
function takeMessage() {
  const message = { text: $("#prompt").value, pictures: attached };
  if (!message.text.trim() && !attached.length) throw new Error("Type a prompt, or pick an example.");
  fill("", $("#prediction").value);
  showAttached([]);
  return message;
}

// In front of whatever has been written since.
function putBack({ text, pictures }) {
  fill([text, $("#prompt").value].filter(Boolean).join("\n\n"), $("#prediction").value);
  showAttached([...pictures, ...attached]);
}

for (const [name, prompt] of Object.entries(EXAMPLES)) {
  const button = element("button", { type: "button", textContent: name });
  button.addEventListener("click", () => {
    if (hasOwnText()) replaced.push([$("#prompt").value, $("#prediction").value]);
    fill(prompt, "");
  });
  $("#examples").append(button);
}
$("#undo").addEventListener("click", () => {
  fill(...replaced.pop());
  $("#prompt").focus();
});
$("#form").addEventListener("input", showWhatIsSent);
$("#form").addEventListener("input", showUndo);
$("#prompt").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) $("#run").click();
});
