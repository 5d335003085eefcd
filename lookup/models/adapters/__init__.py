"""Readers of LoRA adapters: PEFT folders, repos on the hub, and GGUF files."""
