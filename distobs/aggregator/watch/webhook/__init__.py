"""Posts findings to the operator's webhook, from the event loop: `formats` writes them, and `sender` sends them."""
