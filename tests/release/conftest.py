import os

# These tests need the two environments that run.sh makes.
collect_ignore_glob = [] if "TEST_TORCH" in os.environ else ["*"]
