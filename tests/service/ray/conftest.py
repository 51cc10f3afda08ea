import os

collect_ignore = [] if "TEST_RAY" in os.environ else ["test_ray_troubles.py"]
