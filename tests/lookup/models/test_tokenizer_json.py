"""A checkpoint's tokenizer.json decides its ids, whichever class its tokenizer_config.json names."""

import functools
import json

import pytest
import tokenizers
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer

from lookup.models.download import fetch
from lookup.progress import silent
from lookup.text.tokenizer import Tokenizer
from lookup.text.vocabulary import fingerprint
from tests.support.models import SMOL

SPECIAL = ["<unk>", "<s>", "</s>"]
TRAINING = ["Don't pay 1200 or 12.5 for the Café.\n\n1. The  ﬁrst\n2. the second\r\n", "日本語 a_b (x) 2024"] * 3
FRAGMENTS = [*SPECIAL, "<|im_end|>", "<|endoftext|>", "<mask>", "<tag>", *" ".join(TRAINING).split(" ")]
FRAGMENTS += [" ", "  ", "\n", "\n\n", "\t", "1", "123", "e\N{COMBINING ACUTE ACCENT}"]
TEXTS = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=4), max_size=12).map("".join)
# Each class would build other steps than its file has.
CLASSES = {
    "GPT2Tokenizer": "bytes",
    "Qwen2Tokenizer": "bytes",
    "GPTNeoXTokenizer": "bytes",
    "CohereTokenizer": "bytes",
    "LlamaTokenizerFast": "spaces",
    "CodeLlamaTokenizer": "spaces",
    "GemmaTokenizer": "spaces",
    "XGLMTokenizer": "unigram",
}


@functools.cache
def trained(kind):
    common = {"vocab_size": 330, "special_tokens": SPECIAL, "show_progress": False}
    backend = tokenizers.Tokenizer(models.Unigram() if kind == "unigram" else models.BPE(unk_token="<unk>"))
    trainer = trainers.BpeTrainer(**common)
    if kind == "bytes":
        backend.normalizer = normalizers.NFKC()
        splits = [pre_tokenizers.Punctuation(), pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
        backend.pre_tokenizer = pre_tokenizers.Sequence(splits)
        backend.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), **common)
    elif kind == "spaces":
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse()])
    else:
        backend.normalizer = normalizers.Lowercase()
        backend.pre_tokenizer = pre_tokenizers.Metaspace()
        backend.decoder = decoders.Metaspace()
        trainer = trainers.UnigramTrainer(unk_token="<unk>", **common)
    backend.train_from_iterator(TRAINING, trainer)
    backend.add_tokens([AddedToken("<tag>", rstrip=True, normalized=False)])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return backend


def save(folder, kind, **config):
    trained(kind).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "config.json").write_text("{}")
    return folder


@pytest.fixture(scope="module", params=[SMOL, *CLASSES])
def folder(request, tmp_path_factory):
    if request.param == SMOL:
        return fetch(SMOL, silent, weights=False)
    kind = CLASSES[request.param]
    flags = {"add_bos_token": False, "add_eos_token": True, "add_prefix_space": True, "legacy": False}
    flags |= {"split_special_tokens": True, "clean_up_tokenization_spaces": True}
    added = {trained(kind).token_to_id("<tag>"): {"content": "<tag>", "lstrip": True, "normalized": False}}
    return save(tmp_path_factory.mktemp(kind), kind, tokenizer_class=request.param, added_tokens_decoder=added, **flags)


def test_ids_and_text_are_those_of_the_tokenizers_library(folder):
    ours = Tokenizer("model", folder, 2048)  # It reads a text of 16,384 characters or more in windows.
    theirs = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))

    @settings(max_examples=60)
    @given(TEXTS)
    @example("\n\n1.")
    @example("a <tag> b</s>c<mask>")
    def agree(text):
        ids = theirs.encode(text).ids
        assert ours.encode(text) == ids
        assert ours.encode_fragment(text) == theirs.encode(text, add_special_tokens=False).ids
        assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=False)

    agree()
    long_text = "".join(TRAINING) * 80
    assert ours.encode(long_text) == theirs.encode(long_text).ids
    assert ours.size == theirs.get_vocab_size()


def test_the_fingerprint_is_that_of_the_vocabulary_which_the_class_builds(folder):
    """Stored corpus and history files hold that one."""

    class Rebuilt:
        to_json = AutoTokenizer.from_pretrained(folder).backend_tokenizer.to_str

    assert fingerprint(Tokenizer("model", folder, 4096)) == fingerprint(Rebuilt)


def test_the_config_can_add_a_token_and_the_class_can_name_one_but_not_invent_one(tmp_path):
    size = trained("spaces").get_vocab_size()
    added = {size: {"content": "<call>", "normalized": False, "special": True}}
    named = {"tokenizer_class": "LlamaTokenizer", "added_tokens_decoder": added, "bos_token": None}
    tokenizer = Tokenizer("model", save(tmp_path, "spaces", **named), 100)
    assert tokenizer.encode_fragment("<call>") == [size]
    assert (tokenizer.eos_ids, tokenizer.special_token("bos_token")) == ([2], None)
    assert Tokenizer("model", save(tmp_path, "spaces", tokenizer_class="GPT2Tokenizer"), 100).eos_ids == []


def test_training_settings_in_the_file_change_no_prompt(tmp_path):
    backend = tokenizers.Tokenizer.from_file(str(save(tmp_path, "bytes") / "tokenizer.json"))
    expected = backend.encode(TRAINING[0]).ids
    backend.enable_truncation(4)
    backend.enable_padding(length=99, pad_token="<unk>")
    backend.model.dropout = 0.9
    backend.save(str(tmp_path / "tokenizer.json"))
    assert Tokenizer("model", tmp_path, 100).encode(TRAINING[0]) == expected
