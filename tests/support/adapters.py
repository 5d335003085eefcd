"""LoRA adapters with random weights, saved by PEFT, and PEFT's own logits for them."""

import re
import zlib
from pathlib import Path

import torch

from tests.support.models import reference_model

_NOT_ADAPTED = re.compile(r"lm_head|vis(ion|ual)|audio|projector|connector|router|\.gate$|mixer\.out_proj")


def save_tiny_adapter(base_folder, folder, seed=None, dtype=torch.float32, **lora_config):
    """By default it has rank 4, on every projection of the text model, and changes most of the model's tokens.

    Without a `seed`, the weights follow from the folder's name, so that two adapters of a test differ.
    """
    from peft import LoraConfig, get_peft_model

    model = reference_model(base_folder)
    linears = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    targets = "|".join(re.escape(name) for name in linears if not _NOT_ADAPTED.search(name))
    model = get_peft_model(model, LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": targets, **lora_config}))
    random = torch.Generator().manual_seed(zlib.crc32(Path(folder).name.encode()) if seed is None else seed)
    with torch.no_grad():
        for name, tensor in model.named_parameters():
            if "lora_A" in name or "lora_B" in name:
                tensor.normal_(std=0.12, generator=random)
    model.to(dtype).save_pretrained(folder, save_embedding_layers=False)
    return folder


def adapted_reference(base_folder, folder):
    """PEFT's model, for `reference_logits`."""
    from peft import PeftModel

    return PeftModel.from_pretrained(reference_model(base_folder), str(folder)).eval()
