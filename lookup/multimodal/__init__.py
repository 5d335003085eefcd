"""Images in prompts: reading them, their placeholder tokens, and the vision towers that encode them."""
