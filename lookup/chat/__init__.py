"""Conversations: messages and tools into a prompt, and an answer into reasoning, content and calls."""
