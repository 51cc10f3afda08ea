"""What each program prints, and the clues that its lines give. A reader serves one file, in the calling thread."""
