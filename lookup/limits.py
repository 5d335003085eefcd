"""Sizes that the engine, the drafter and the runners agree on."""

MAX_DRAFT_NODES = 64  # A node's ancestors are the bits of one word.
MAX_TOP = 20  # likeliest tokens that a draw can report
