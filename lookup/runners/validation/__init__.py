"""Checks that a runner computes what it should: at start-up on a GPU, in `lookup check`, and in the tests."""
