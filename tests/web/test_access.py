"""Who may do what, on real agents."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import requests

from distobs import config
from distobs.service.standalone import Standalone
from support.jobs import Job, http

SCRIPT = "import distobs; distobs.start(); gate()"
ELSEWHERE = {"Host": "rebound.example"}
# A new route fails the walk until it stands in this file.
WRITTEN = [line.split() for line in Path(__file__).with_name("route_levels.txt").read_text().splitlines()]
# Who gets in under DISTOBS_AUTH=auto, token and none. `site` is another site's page, in a browser that has the token.
EVERYONE = "stranger guesser owner reader controller site"
ADMITTED = {
    "probe": (EVERYONE, EVERYONE, EVERYONE),
    "metrics": (EVERYONE, "reader controller site", EVERYONE),
    "read": ("owner reader controller site", "reader controller site", EVERYONE),
    "call": ("owner reader controller", "reader controller", "stranger guesser owner reader controller"),
    "profile": ("owner controller", "controller", "owner controller"),
    "control": ("controller", "controller", "controller"),
    "link": ("reader controller", "reader controller", "reader controller"),
}
AUTHS = ("auto", "token", "none")


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    jobs = {auth: Job(tmp_path_factory.mktemp(auth), SCRIPT, watched=False, DISTOBS_AUTH=auth) for auth in AUTHS}
    try:
        for job in jobs.values():
            job.state()
        yield jobs
    finally:
        for job in jobs.values():
            job.close()


def bearer(job, which):
    return {"Authorization": f"Bearer {job.state()[which]}"}


def filled(route):
    return re.sub(r"{\w+}", "ping", route.replace("{rank}", "0"))


def paths(method, *levels):
    return [path for its_method, path, level in WRITTEN if its_method == method and level in levels]


@pytest.mark.parametrize("auth", AUTHS)
def test_every_route_of_the_server_has_the_access_rule_that_is_written_down(jobs, auth):
    router = Standalone(config.load({})).server._runner.app.router
    routes = {(route.method, route.resource.canonical) for route in router.routes()}
    rules = {(method, path): level.lower() for method, path, level in WRITTEN}
    rules |= {("HEAD", route): rule for (method, route), rule in rules.items() if method == "GET"}
    assert routes == rules.keys()
    job, control = jobs[auth], bearer(jobs[auth], "control_token")
    askers = {
        "stranger": ELSEWHERE,
        "guesser": ELSEWHERE | {"Authorization": "Bearer wrong\xe9"},
        "owner": {},
        "reader": ELSEWHERE | bearer(job, "read_token"),
        "controller": ELSEWHERE | control,
        "site": control | {"Origin": "http://other.example"},
    }
    with requests.Session() as session:
        session.trust_env = False
        for (method, route), rule in rules.items():
            # Whoever is let in is then refused for the argument, which spares the pages' work.
            url, tried = f"{job.url}{filled(route)}?unknown=1", ["stranger"] if method == "HEAD" else askers
            statuses = {who: session.request(method, url, headers=askers[who]).status_code for who in tried}
            admitted = {who for who, status in statuses.items() if status not in (401, 403)}
            assert admitted == set(ADMITTED[rule][AUTHS.index(auth)].split()) & set(tried), (method, route, statuses)
            assert 500 not in statuses.values(), (method, route)


def test_the_stores_token_cannot_profile_by_another_route(jobs):
    job, headers = jobs["auto"], ELSEWHERE | bearer(jobs["auto"], "read_token")
    for path in (
        "/ranks/0/handler/torch_profile",
        "/api/v1/handler/distobs_profile",
        "/api/v1/handler/fr_dump_file",
        "/ranks/0/handler/torchcomms_fr_dump_file",
        "/pyspy_dump?native=1",
        "/ranks/0/handler/pyspy_dump?native=0&native=x",
    ):
        assert job.get(path, headers=headers).status_code == 403


def test_another_site_cannot_make_the_users_browser_act(jobs):
    acting = [filled(route) for route in paths("GET", "CALL", "PROFILE")]
    for headers in ({"Origin": "http://other.example"}, {"Sec-Fetch-Site": "cross-site"}):
        assert {jobs["auto"].get(path, headers=headers).status_code for path in acting} == {403}


@pytest.mark.parametrize("route", paths("POST", "CONTROL"))
def test_control_needs_the_control_token_and_the_same_origin(jobs, route):
    job = jobs["auto"]
    control, url = bearer(job, "control_token"), job.url + filled(route)
    tries = [{}, bearer(job, "read_token"), control | {"Origin": "http://other.example"}, control | {"Origin": job.url}]
    # The last is let in, and then refused for what it asks.
    assert [http(url, "POST", headers=headers).status_code for headers in tries] == [401, 403, 403, 400]


@pytest.mark.parametrize("route", ["/ranks/0/handler", "/api/v1/handler"])
def test_control_cannot_be_called_as_a_handler(jobs, route):
    job = jobs["none"]
    for name in ("distobs_control", "distobs%5Fcontrol"):
        assert http(f"{job.url}{route}/{name}", "POST", data="{}").status_code == 403


def test_a_token_in_a_link_becomes_a_cookie_and_leaves_the_address(jobs):
    job = jobs["token"]
    reply = job.get(f"/ranks/0/stacks?raw=1&token={job.state()['control_token']}", headers={"Accept": "text/html"})
    assert (reply.status_code, reply.url) == (200, f"{job.url}/ranks/0/stacks?raw=1")
    assert re.search("HttpOnly.*SameSite=", reply.history[0].headers["Set-Cookie"])


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
def test_another_user_of_the_machine_is_refused(jobs):
    client = f"""
import http.client, os, encodings.idna
os.setuid(65534)
connection = http.client.HTTPConnection("127.0.0.1", {jobs["auto"].port})
connection.request("GET", "/stacks")
print(connection.getresponse().status)
"""
    assert subprocess.run([sys.executable, "-c", client], capture_output=True, text=True).stdout == "401\n"


def test_tokens_are_private_and_open_routes_show_no_paths(jobs):
    job = jobs["auto"]
    (folder,) = job.agents().values()
    assert (folder.stat().st_mode & 0o777, (folder / "token").stat().st_mode & 0o777) == (0o700, 0o600)
    open_paths = map(filled, paths("GET", "PROBE", "METRICS"))
    for text in [job.log, *(job.get(path).text for path in open_paths)]:
        assert str(job.folder) not in text
        assert job.state()["control_token"] not in text
