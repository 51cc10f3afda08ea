"""What the pages show, laid out."""
