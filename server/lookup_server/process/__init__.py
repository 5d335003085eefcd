"""The engine in a process of its own, where HTTP can't take the interpreter's lock from it."""
