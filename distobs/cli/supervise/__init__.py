"""The parent process of a watched command."""
