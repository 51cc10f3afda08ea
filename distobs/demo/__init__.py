"""The job that `distobs demo` runs: a launcher, and a training script. Each runs as a process of its own."""
