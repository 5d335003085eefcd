"""HTTP itself: access, bodies, errors, events and the listening socket."""
