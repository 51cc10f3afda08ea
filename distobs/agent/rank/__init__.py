"""One rank, as its agent reads it. `Rank` owns its file and its process; `state` and `history` report on it."""
