"""Turns a model's name into a local folder."""

from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, HFValidationError

from lookup.errors import LoadError, first_line
from lookup.progress import Progress

_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken"]
WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin")


def fetch(model: str, progress: Progress, *, weights: bool = True) -> Path:
    """The folder `model`, or else the hub's model of that name, from the cache where the hub is out of reach."""
    path = Path(model).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise LoadError(f"{model} is a file. Name the folder that holds config.json and the weights.")
    progress(f"Fetching {model}", 0, None)
    try:
        for pattern in WEIGHT_FILES:
            wanted = [*_SMALL_FILES, pattern] if weights else _SMALL_FILES
            folder = Path(snapshot_download(model, allow_patterns=wanted, ignore_patterns=["onnx/*", "original/*"]))
            if not weights or any(folder.glob(pattern)):
                break
    except HFValidationError as error:
        raise LoadError(f"There is no folder {model}, and it is not a hub name of the form owner/model.") from error
    except GatedRepoError as error:
        raise LoadError(f"{model} is gated. Accept its terms on huggingface.co, and set HF_TOKEN.") from error
    except Exception as error:  # The hub's client has many types for a failed download.
        if isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403, 404):
            raise LoadError(
                f"Can't find {model}, as a folder or on the Hugging Face hub. "
                "Check the name, or set HF_TOKEN if the model is private."
            ) from error
        raise LoadError(
            f"Can't find {model} here, and downloading it failed: {first_line(error)} "
            "Check the name, the network and the free disk space, or name a local folder."
        ) from error
    return folder
