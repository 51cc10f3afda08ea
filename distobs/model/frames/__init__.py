"""What stack frames say: whose code they are, and which ranks stand at the same lines. Pure functions."""
