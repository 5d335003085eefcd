"""Tiny embedders and rerankers, and a blocking call to a pooler."""

import json
import queue
import string

import torch
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification, PreTrainedTokenizerFast

from lookup import EngineOptions
from lookup.pooling.base import PoolingRequest
from lookup.pooling.loading import load_pooler

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
E5 = "intfloat/e5-small-v2"
MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"
PIECES = [
    "[UNK]",
    "[PAD]",
    "[CLS]",
    "[SEP]",
    *string.ascii_lowercase,
    *(f"##{each}" for each in string.ascii_lowercase),
]
WIDTH = 32
POSITIONS = 64


def open_pooler(model, **options):
    return load_pooler(model, EngineOptions(device="cpu", **{"threads": 1, **options}))


def pooled(pooler, inputs, **fields):
    outcomes = queue.SimpleQueue()
    pooler.submit(PoolingRequest(inputs=inputs, **fields), outcomes.put)
    outcome = outcomes.get(timeout=120)
    if isinstance(outcome, Exception):
        raise outcome
    return outcome.values


def letter_tokenizer():
    """Each letter is a token."""
    backend = Tokenizer(models.WordPiece({piece: token for token, piece in enumerate(PIECES)}, unk_token="[UNK]"))
    backend.normalizer = normalizers.BertNormalizer()
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    backend.decoder = decoders.WordPiece()
    names = ["input_ids", "token_type_ids", "attention_mask"]
    roles = {"pad_token": "[PAD]", "cls_token": "[CLS]", "sep_token": "[SEP]", "unk_token": "[UNK]"}
    return PreTrainedTokenizerFast(tokenizer_object=backend, model_input_names=names, **roles)


def save_tiny_encoder(folder, kind="bert", labels=None):
    """With `labels` it is a cross-encoder."""
    config = AutoConfig.for_model(
        kind,
        vocab_size=len(PIECES),
        hidden_size=WIDTH,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=4,
        max_position_embeddings=POSITIONS,
        pad_token_id=1,
        initializer_range=0.2,
        num_labels=labels or 2,
    )
    torch.manual_seed(0)
    model = (AutoModelForSequenceClassification if labels else AutoModel).from_config(config)
    with torch.no_grad():  # Biases start as zeros and norms as ones, which would hide one that is left out.
        for tensor in model.parameters():
            if tensor.ndim == 1:
                tensor += 0.1 * torch.randn_like(tensor)
    model.save_pretrained(folder)
    letter_tokenizer().save_pretrained(folder)
    return folder


def add_modules(folder, **modules):
    """sentence-transformers' files. `modules` has the config of each one after the Transformer, by its class."""
    entries = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for number, (kind, settings) in enumerate(modules.items(), 1):
        entries.append({"path": f"{number}_{kind}", "type": f"sentence_transformers.models.{kind}"})
        (folder / f"{number}_{kind}").mkdir()
        (folder / f"{number}_{kind}/config.json").write_text(json.dumps(settings))
    (folder / "modules.json").write_text(json.dumps(entries))
    return folder
