"""Each of a GGUF file's tokenizer keys is read, or is known to change no answer, or has the file refused."""

from lookup.errors import LoadError
from lookup.models.gguf.header import Header

END_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
INFILL_ROLES = {"fim_pre": "prefix", "fim_suf": "suffix", "fim_mid": "middle"}  # with their names in older files
ROLES = ("bos", "unknown", "padding", *END_ROLES, *INFILL_ROLES, *INFILL_ROLES.values())

READ = {
    *(f"ggml.{role}_token_id" for role in ROLES),
    *("ggml.model", "ggml.pre", "ggml.tokens", "ggml.token_type", "ggml.scores", "ggml.merges"),
    *("ggml.add_bos_token", "ggml.add_eos_token", "ggml.add_space_prefix", "ggml.normalizer.nfc"),
    *("ggml.eos_token_ids", "ggml.suppress_tokens", "chat_template"),
}
WITHOUT_EFFECT = {
    # For encoders, which take pairs of texts and masks.
    *(f"ggml.{role}_token_id" for role in ("seperator", "separator", "sep", "cls", "mask")),
    *("ggml.token_type_count", "ggml.add_sep_token"),
    # llama.cpp reads these only for kinds of tokenizer that are refused here, or only to print a prompt.
    *("ggml.precompiled_charsmap", "ggml.remove_extra_whitespaces", "rwkv.world", "ggml.clean_spaces"),
    # They say again what other keys say.
    *("huggingface.json", "chat_templates", "ggml.unk_token_id", "ggml.pad_token_id"),
}


def refuse_unknown_keys(header: Header) -> None:
    """An option that is switched off asks for nothing, whatever it is."""
    for key, value in header.metadata.items():
        group, _, name = key.partition(".")
        known = name in READ or name in WITHOUT_EFFECT or name.startswith("chat_template.")
        if group == "tokenizer" and not known and value is not False and value not in ("", "never", []):
            raise LoadError(
                f"{header.files[0]} has the tokenizer setting {key!r:.80}, which is not implemented, so its prompts "
                "could get the wrong tokens. Serve the original model, or remove the key with gguf-new-metadata."
            )
