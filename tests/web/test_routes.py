"""How pages and routes are declared, and the access level of each."""

from pathlib import Path

from distobs.web import server
from distobs.web.routes import knobs as control

LEVELS = Path(__file__).with_name("route_levels.txt")


def test_each_route_has_the_methods_and_the_level_that_are_written_down():
    gets = {path: level.name for path, (level, _) in server.ROUTES.items()} | {"/{rest:.*}": "READ"}
    declared = [["GET", path, level] for path, level in gets.items()]
    declared += [["POST", path, level] for path, level in gets.items() if level == "CALL"]
    declared += [["POST", path, level.name] for path, (level, _) in control.POST_ROUTES.items()]
    assert sorted(declared) == sorted(line.split() for line in LEVELS.read_text().splitlines())
