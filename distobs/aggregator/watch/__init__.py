"""The watch loop: when to judge (schedule), on what (evidence), what is news (episodes), and who is told."""
