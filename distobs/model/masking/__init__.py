"""Keeps secrets out of all that distobs shows, stores or sends. Any thread may use it."""
