"""Trained drafters: finding their files, and describing each kind."""
