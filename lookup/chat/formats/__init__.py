"""The chat formats. A family's file describes it, and a line here registers it."""

from lookup.chat.formats import (
    deepseek,
    gemma4,
    glm,
    harmony,
    hermes,
    lfm2,
    llama,
    mistral,
    muse_glimmer,
    nemotron,
    olmo3,
    qwen_coder,
)
from lookup.chat.formats.base import Format

# Where a template shows only a marker that several share, the first is taken.
FORMATS: tuple[Format, ...] = (
    *hermes.FORMATS,
    *qwen_coder.FORMATS,
    *glm.FORMATS,
    *gemma4.FORMATS,
    *harmony.FORMATS,
    *muse_glimmer.FORMATS,
    *nemotron.FORMATS,
    *lfm2.FORMATS,
    *olmo3.FORMATS,
    *mistral.FORMATS,
    *deepseek.FORMATS,
    *llama.FORMATS,
)
