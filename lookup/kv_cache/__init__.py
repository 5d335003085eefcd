"""Who holds the runner's memory of past tokens: running sequences, and the prefix cache."""
