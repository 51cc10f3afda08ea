"""How pages and routes are declared, and the access level of each."""

import re
import sys
from pathlib import Path

import pytest

from distobs import config
from distobs.service.standalone import Standalone
from distobs.web import registry
from distobs.web.access import Level
from distobs.web.middlewares import ENDPOINTS
from support.fleet import Fleet
from support.jobs import http

LEVELS = Path(__file__).with_name("route_levels.txt")
IMPORTS = """
from distobs.web.access import Level
from distobs.web.endpoint import Endpoint, Heading, MenuEntry
from distobs.web.pages.page import Page, PageResult

async def greet(request):
    texts = {rank: f"{request.query.text('word')}, rank {rank}" for rank in request.ranks}
    return PageResult("texts.html", {"texts": texts}, request.ranks, shown={"texts": texts})

MENU = MenuEntry(Heading.CAUSE, "Greetings", "what each rank is told")
"""


@pytest.fixture
def add_file(tmp_path, monkeypatch):
    """Writes a page's file, and adds its line to the list."""

    def add(declaration):
        (tmp_path / "throwaway_page.py").write_text(f"{IMPORTS}\nROUTES = [{declaration}]\n")
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setattr(registry, "MODULES", ["throwaway_page", *registry.MODULES])

    yield add
    sys.modules.pop("throwaway_page", None)


def test_each_route_has_the_methods_and_the_level_that_are_written_down():
    endpoints = Standalone(config.load({})).server._runner.app[ENDPOINTS]
    served = [[route.method, route.resource.canonical, each.level.name] for route, each in endpoints.items()]
    written = [line.split() for line in LEVELS.read_text().splitlines()]
    written += [["HEAD", path, level] for method, path, level in written if method == "GET"]
    assert sorted(served) == sorted(written)


def test_the_navigation_has_the_order_of_the_list():
    paths = {heading: " ".join(link.path for link in links) for heading, links in registry.navigation().items()}
    assert list(paths.items()) == [
        ("Find the cause", "report stacks collectives flame timeline compile"),
        ("Capture and control", "profile dumper knobs metrics incidents"),
        (
            "torch's own sources",
            "pyspy_dump fr_trace fr_trace_nccl torchcomms_fr_trace fr_dump_file c10d_health_check "
            "torchcomms_health_check wait_counters tcpstore",
        ),
    ]


def test_a_new_page_needs_only_its_declaration_and_a_line_in_the_list(add_file):
    add_file('Page("/greetings", "Greetings", greet, Level.READ, MENU, arguments=("word",))')
    with Fleet(2) as fleet:
        assert "<pre>hello, rank 1</pre>" in http(f"{fleet.url}/greetings?word=hello").text
        assert http(f"{fleet.url}/ranks/1/greetings?word=hi&format=json").json()["texts"] == {"1": "hi, rank 1"}
        assert "did you mean 'word'" in http(f"{fleet.url}/greetings?wort=hi").text
        assert http(f"{fleet.url}/greetings", headers={"Host": "elsewhere.example"}).status_code == 401
        home = http(fleet.url).text
    assert len(re.findall('href="./greetings">Greetings</a>', home)) == 2  # in the header, and in the list of pages
    assert "what each rank is told" in home


@pytest.mark.parametrize("declaration", ['Page("/greetings", "Greetings", greet)', 'Endpoint("/greetings", greet)'])
def test_a_page_or_route_without_an_access_level_is_refused_at_the_start_by_name(add_file, declaration):
    add_file(declaration)
    with pytest.raises(ValueError, match="the route /greetings has no access level"):
        Standalone(config.load({}))


def test_a_method_that_a_path_does_not_take_is_refused_with_those_that_it_does():
    with Fleet(2) as fleet:
        reply = http(f"{fleet.url}/stacks", "POST")
    assert (reply.status_code, reply.headers["Allow"]) == (405, "GET,HEAD")


def test_an_agent_refuses_every_change_and_names_a_malformed_one_as_the_aggregator_would(monkeypatch):
    knob = {"name": "lr", "value": "1"}
    sound = {"/knobs": {"data": knob}, "/api/v1/knobs": {"json": knob}, "/dumper": {"data": {"do": "reset"}}}
    commands = [each.path for each in registry.endpoints() if each.level is Level.CONTROL]
    with Fleet(2) as fleet:
        monkeypatch.setattr(fleet.job.role, "takes_changes", False)
        control = {"Authorization": f"Bearer {fleet.service.control_token}"}
        for path in commands:
            reply = http(fleet.url + path.format(method="reset"), "POST", headers=control, **sound.get(path, {}))
            assert (reply.status_code, "only the aggregator" in reply.text.lower()) == (400, True), path
        for path in sound:
            reply = http(fleet.url + path, "POST", headers=control)
            assert reply.text.startswith(("distobs: the form needs", "distobs: send JSON")), path


def test_a_path_that_only_ends_in_the_name_of_an_acting_handler_keeps_its_own_level():
    with Fleet(2) as fleet:
        reader = {"Host": "elsewhere.example", "Authorization": f"Bearer {fleet.service.read_token}"}
        assert http(f"{fleet.url}/nothing/torch_profile", headers=reader).status_code == 404
        assert http(f"{fleet.url}/dumper/torch_profile", "POST").status_code == 401


def test_a_scripts_page_is_for_readers_unless_it_stands_for_an_acting_one():
    statuses = {"/profile": 502, "/own": 502, "/fr_dump_file": 403, "/pyspy_dump?native=1": 403, "/api/v1/status": 200}
    with Fleet(2) as fleet:
        fleet.service.frontend.routes = [path.partition("?")[0] for path in statuses]  # no process serves them
        reader = {"Host": "elsewhere.example", "Authorization": f"Bearer {fleet.service.read_token}"}
        assert {path: http(fleet.url + path, headers=reader).status_code for path in statuses} == statuses
        assert http(f"{fleet.url}/own", headers={"Host": "elsewhere.example"}).status_code == 401
