"""OpenAI's API: each route beside its schema."""
