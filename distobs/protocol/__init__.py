"""What crosses a border between two processes."""
