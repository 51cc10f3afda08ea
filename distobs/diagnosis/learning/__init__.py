"""What the rules on learning work out: the range of a loss, and which ranks are replicas of each other."""
