"""Speculative decoding: proposers offer tokens, and a tree of the likeliest is sized by what a step costs."""
