"""The sources of draft tokens, a file each."""
