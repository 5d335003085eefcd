"""A GGUF file of a BERT embedder, as transformers' model and a WordPiece tokenizer."""

from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import BertConfig, BertModel

from lookup.errors import LoadError, first_line
from lookup.models.gguf.blocks import read_matrix
from lookup.models.gguf.header import Header
from lookup.models.gguf.vocabulary import CONTROL

_WORD_START = "\N{LOWER ONE EIGHTH BLOCK}"
_EMBEDDINGS = {
    "token_embd": "word_embeddings",
    "token_types": "token_type_embeddings",
    "position_embd": "position_embeddings",
    "token_embd_norm": "LayerNorm",
}
_IN_LAYER = {
    "attn_q": "attention.self.query",
    "attn_k": "attention.self.key",
    "attn_v": "attention.self.value",
    "attn_output": "attention.output.dense",
    "attn_output_norm": "attention.output.LayerNorm",
    "ffn_up": "intermediate.dense",
    "ffn_down": "output.dense",
    "layer_output_norm": "output.LayerNorm",
}


def read_bert(name: str, header: Header) -> Any:
    """In fp32, whatever the file's types."""
    try:
        config: Any = BertConfig.from_dict(
            {
                "vocab_size": header.tensor("token_embd.weight").rows,
                "type_vocab_size": header.tensor("token_types.weight").rows,
                "max_position_embeddings": header.tensor("position_embd.weight").rows,
                "hidden_size": header.tensor("token_embd.weight").shape[-1],
                "intermediate_size": header.tensor("blk.0.ffn_up.weight").rows,
                "num_hidden_layers": min(header.get("block_count"), len(header.tensors)),
                "num_attention_heads": header.get("attention.head_count"),
                "layer_norm_eps": header.get("attention.layer_norm_epsilon"),
            }
        )
        model = BertModel(config, add_pooling_layer=False)
        model.load_state_dict(dict(_weight(header, stored) for stored in header.tensors), assign=True)
    except (KeyError, RuntimeError, TypeError, ValueError) as error:
        raise LoadError(f"{name} is not a plain BERT: {first_line(error)} Serve the original model.") from error
    return model.eval()


def _weight(header: Header, stored: str) -> tuple[str, torch.Tensor]:
    *block, module, suffix = stored.split(".")
    place = f"encoder.layer.{block[1]}.{_IN_LAYER[module]}" if block else f"embeddings.{_EMBEDDINGS[module]}"
    tensor = header.tensors[stored]
    return f"{place}.{suffix}", read_matrix(tensor).floats().view(tensor.shape)


def read_word_pieces(name: str, header: Header) -> Tokenizer:
    """llama.cpp marks the pieces that start a word, where WordPiece marks the others."""
    settings = {key.removeprefix("tokenizer.ggml."): value for key, value in header.metadata.items()}
    try:
        marked = list(zip(settings["tokens"], settings["token_type"], strict=True))
        pieces = [_word_piece(piece, kind) for piece, kind in marked]
        first = settings.get("bos_token_id", settings.get("cls_token_id", 101))
        last = settings.get("seperator_token_id", 102)  # llama.cpp's spelling
        vocabulary = {piece: token for token, piece in enumerate(pieces)}
        tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token=pieces[settings.get("unknown_token_id", 100)]))
        tokenizer.post_processor = processors.BertProcessing((pieces[last], last), (pieces[first], first))
    except (LookupError, TypeError, ValueError) as error:
        raise LoadError(f"The tokenizer of {name} is damaged: {first_line(error)} Convert it again.") from error
    tokenizer.normalizer = normalizers.BertNormalizer(
        lowercase=settings.get("normalizer.lowercase", True), strip_accents=settings.get("normalizer.strip_accents")
    )
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    tokenizer.add_special_tokens([piece for piece, kind in marked if kind == CONTROL])
    return tokenizer


def _word_piece(piece: str, kind: int) -> str:
    if piece.startswith(_WORD_START):
        return piece[1:]
    is_special = kind == CONTROL or (piece.startswith("[") and piece.endswith("]"))
    return piece if is_special else f"##{piece}"
