"""What a step drafts, and how much of that is worth verifying."""
