"""The `lookup` command, with a file for each subcommand."""
