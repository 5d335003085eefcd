"""Sizes that the engine, the proposers and the runners agree on."""

MAX_DRAFT_NODES = 64  # in one sequence's draft tree, so that a node's tree attention mask fits in one word
MAX_TOP = 20  # the most top logprobs that a sampled row can report

# An outline is the fixed text of an answer. Its blank is a digit, which tokenizers keep apart from markup.
OUTLINE_BLANK = "0"
MAX_OUTLINE_LENGTH = 2**13  # characters
