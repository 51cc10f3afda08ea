"""Errors and tokens: a browser gets a page with a way on, and any other client the plain text."""

from dataclasses import replace
from pathlib import Path

import pytest

from distobs.web import client_limits, responses
from support.fleet import Fleet
from support.jobs import http
from support.servers.browser import visit
from support.servers.proxy import proxy

BROWSER = {"Accept": "text/html,application/xhtml+xml,*/*;q=0.8"}
ELSEWHERE = {"Host": "elsewhere.example"}
TOKEN_FILE = "/dev/shm/distobs-1000-0123/token"


@pytest.fixture
def fleet():
    with Fleet(2) as fleet:
        fleet.service.token_file = Path(TOKEN_FILE)
        yield fleet


def configure(fleet, **settings):
    fleet.service.settings = replace(fleet.service.settings, **settings)


@pytest.mark.parametrize(
    ("method", "path", "status", "words"),
    [
        ("GET", "/stacks?rank=1", 400, "did you mean"),
        ("GET", "/ranks/0/handler/distobs_control", 403, "cannot be called by name"),
        ("GET", "/ranks/7/stacks", 404, "no rank 7 in a job of 2"),
        ("GET", "/a%2Fb/c", 404, "no such page"),
        ("POST", "/stacks", 405, "Method Not Allowed"),
        ("POST", "/api/v1/handler/ping", 413, "1 MiB at most"),
        ("GET", "/api/v1/incident", 429, "Try again shortly"),
        ("GET", "/own", 502, "own handlers do not answer"),
    ],
)
def test_an_error_is_a_page_for_a_browser_and_text_for_the_rest(fleet, monkeypatch, method, path, status, words):
    monkeypatch.setitem(client_limits.MAX_AT_ONCE, "bundles", 0)
    fleet.service.frontend.routes = ["/own"]  # no process serves it
    body = b"x" * (1 + (1 << 20)) if status == 413 else None
    plain = http(fleet.url + path, method, data=body)
    page = http(fleet.url + path, method, data=body, headers=BROWSER)
    assert (plain.status_code, page.status_code) == (status, status)
    assert (plain.headers["Content-Type"][:10], page.headers["Content-Type"][:9]) == ("text/plain", "text/html")
    assert (words in plain.text, words in page.text) == (True, True)
    root = "../" * (path.count("/") - 1) or "./"
    assert f'<a href="{root}">Back to the overview</a>' in page.text
    for name in ("Retry-After", "Allow"):
        assert page.headers.get(name) == plain.headers.get(name)


def test_a_failure_that_a_handler_returns_is_a_page_too(fleet):
    plain, page = (http(f"{fleet.url}/ranks/0/handler/ping", headers=headers) for headers in ({}, BROWSER))
    assert page.status_code == plain.status_code >= 500
    assert "Try again" in page.text


def test_a_fault_in_what_every_page_shows_still_gets_a_page_in_which_its_text_stays_text(fleet, monkeypatch):
    def broken(job):
        raise KeyError("<img src=x>")

    monkeypatch.setattr(responses, "caveats", broken)
    page = http(fleet.url, headers=BROWSER)
    assert page.status_code == 500
    assert ("&lt;img src=x&gt;" in page.text, "<img" in page.text) == (True, False)


@pytest.mark.parametrize("auth", ["auto", "token"])
def test_a_stranger_gets_the_advice_of_the_mode_and_learns_nothing_of_the_job(fleet, auth):
    configure(fleet, auth=auth)
    plain, page = (http(f"{fleet.url}/stacks", headers=ELSEWHERE | headers) for headers in ({}, BROWSER))
    for reply in (plain, page):
        assert (reply.status_code, reply.headers["WWW-Authenticate"]) == (401, 'Bearer realm="distobs"')
        assert ("localhost" in reply.text) == (auth == "auto")
        for private in (TOKEN_FILE, fleet.job.run_id, fleet.service.control_token, "rejected"):
            assert private not in reply.text
    assert 'name="token"' in page.text
    assert fleet.job.run_id not in http(f"{fleet.url}/stacks", "POST", headers=ELSEWHERE | BROWSER).text


@pytest.mark.parametrize("auth", ["auto", "token"])
@pytest.mark.parametrize(("method", "path"), [("GET", "/stacks"), ("POST", "/api/v1/knobs")])
def test_a_script_hears_that_its_token_was_rejected_in_every_mode(fleet, auth, method, path):
    configure(fleet, auth=auth)
    for sent in ({}, {"Authorization": "Bearer wrong"}):
        reply = http(fleet.url + path, method, headers=ELSEWHERE | sent)
        assert (reply.status_code, "was rejected" in reply.text) == (401, bool(sent))


def test_each_kind_of_wrong_token_is_named(fleet):
    configure(fleet, auth="token")
    assert "was rejected" in http(fleet.url, headers={"Authorization": "Bearer wrong"}).text
    assert "of an earlier job" in http(fleet.url, headers=BROWSER, cookies={"distobs_serve": "old"}).text
    reader = http(f"{fleet.url}/profile", headers=BROWSER, cookies={"distobs_serve": fleet.service.read_token})
    assert reader.status_code == 403
    assert ("only allows reading" in reader.text, 'name="token"' in reader.text) == (True, True)
    assert "Nothing was changed" in http(f"{fleet.url}/knobs", "POST", headers=BROWSER).text
    configure(fleet, token="given")
    assert "the value of <code>DISTOBS_TOKEN</code>" in http(fleet.url, headers=BROWSER | ELSEWHERE).text


def test_the_field_rejects_a_wrong_token_and_leads_on_with_the_right_one(fleet, browser):
    configure(fleet, auth="token")
    phone = {"width": 360, "height": 700}
    with (
        proxy(fleet.port, "/behind") as url,
        visit(browser, f"{url}?figure=input", url, expected=["status of 401"], viewport=phone) as tab,
    ):
        assert TOKEN_FILE in tab.inner_text("#token")  # the job's own user could read it anyway
        assert tab.evaluate("document.documentElement.scrollWidth") == 360
        for token, answer in (("wrong", "text=That token was rejected"), (f"{fleet.service.control_token} ", "#map")):
            tab.fill("[name=token]", token)
            tab.click("text=Use this token")
            tab.wait_for_selector(answer)
        assert tab.url == f"{url}?figure=input"
