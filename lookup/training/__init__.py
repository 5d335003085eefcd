"""Trains a drafter on a model's own text. Start at run.py."""
