"""What the proposer of trained drafters is made of: its guesses, the batches of each kind, and their costs."""
