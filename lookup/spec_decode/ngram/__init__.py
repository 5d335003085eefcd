"""The n-gram index, the texts that prompt lookup searches with it, and their files."""
