"""Changes the files of a saved model."""

import json

from safetensors.torch import load_file, save_file


def change_json(file, **settings):
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))


def change_tensors(folder, change):
    tensors = {name: tensor.clone() for name, tensor in change(load_file(folder / "model.safetensors")).items()}
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
