"""One process's link to a Session: requests out, journal entries in, and the waits on them."""
