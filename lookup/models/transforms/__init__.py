"""Rewrites of a model's weights that the native runners share."""
