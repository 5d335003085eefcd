// The pictures of the message that is being written. They come by button, paste or drop.

let attached = []; // { name, url }
let attaching = Promise.resolve(); // Files are read in turn, so that they keep their order.

const pictureElement = ({ name, url }) => element("img", { src: url, alt: name });

function showAttached(pictures) {
  attached = pictures;
  $("#attached").replaceChildren(...pictures.map((picture) => {
    const button = element("button", { type: "button", ariaLabel: `Remove ${picture.name}`, title: `Remove ${picture.name}` });
    button.append(pictureElement(picture), "×");
    button.addEventListener("click", () => {
      showAttached(attached.filter((other) => other !== picture));
      $("#prompt").focus();
    });
    return button;
  }));
}

async function readPicture(file) {
  const url = await new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = reject;
    reader.readAsDataURL(file);
  });
  // Loading reads the header only, where `decode` would fail on a very large photo.
  await new Promise((resolve, reject) => element("img", { onload: resolve, onerror: reject, src: url }));
  return { name: file.name, url };
}

function attach(fileList) {
  const files = [...fileList]; // The browser empties the list once the event is over.
  const model = chosenModel();
  if (model && !model.sees_images) return showError(new Error(`${model.id} can't see pictures.`));
  showError(null);
  attaching = attaching.then(async () => {
    const read = await Promise.all(files.map((file) => readPicture(file).catch(() => null)));
    const refused = files.filter((file, index) => !read[index]).map((file) => file.name);
    showAttached([...attached, ...read.filter(Boolean)]);
    if (refused.length) showError(new Error(`Not a PNG, JPEG, WebP or GIF picture: ${refused.join(", ")}`));
  });
}

$("#attach").addEventListener("click", () => $("#files").click());
$("#files").addEventListener("change", () => {
  attach($("#files").files);
  $("#files").value = ""; // so that the same file can be chosen again
});
document.addEventListener("paste", (event) => {
  const { files, types } = event.clipboardData;
  // Office programs put a picture of the copied text beside it.
  if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
  event.preventDefault();
  attach(files);
});
document.addEventListener("dragover", (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  document.body.classList.add("dropping");
});
document.addEventListener("dragleave", () => document.body.classList.remove("dropping"));
document.addEventListener("drop", (event) => {
  document.body.classList.remove("dropping");
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  attach(event.dataTransfer.files);
});
