"""The one process per Session that decides: rules free of I/O, and the loop that feeds them."""
