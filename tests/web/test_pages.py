"""The pages of torch.distributed.debug, on one real job with subgroups, loader workers and markup in its names."""

import asyncio
import json
import os
import signal

import pytest
import torch

from distobs.aggregator import profiles
from distobs.web.registry import PAGES
from support.jobs import Job, torchrun
from support.servers.browser import PHONE, assert_fits_a_phone, visit

MARKUP = "<img src=x onerror=alert(1)>"
SCRIPT = f"""
    import ctypes, threading
    from torch._C._distributed_c10d import _register_handler
    from torch.utils.data import DataLoader

    def echo(request, response):
        response.set_content(f"{{rank}} got {{request.get_param('word')}}", "text/plain")
        response.set_status(200)

    _register_handler("echo", echo)
    rank = toy.join()
    pair = dist.new_group([0, 2])
    store = dist.distributed_c10d._get_default_store()
    store.set({MARKUP!r}, {MARKUP!r})
    store.set("hub_token", "not-for-pages")
    threading.Thread(target=threading.Event().wait, name={MARKUP!r}, daemon=True).start()
    model, optimizer = toy.ddp()
    loader = DataLoader(toy.Points(3), batch_size=8, num_workers=1, persistent_workers=True, multiprocessing_context="fork")
    for batch in loader:
        toy.train_step(model, optimizer, batch)
    if rank != 1:
        dist.all_reduce(torch.ones(6), group=pair)
    reached("trained")
    if rank == 1:
        gate("freeze")  # the odd line
        ctypes.PyDLL(None).sleep(600)  # holds the GIL
    dist.barrier()
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    command = [*torchrun(3), "--api-key", "not-for-pages"]
    job = Job(
        tmp_path_factory.mktemp("pages"),
        SCRIPT,
        command,
        HTTP_PROXY="http://127.0.0.1:1",
        http_proxy="http://127.0.0.1:1",
    )
    try:
        job.said = job.reached("trained", 3)
        job.finding("rank_stuck", ranks=[1], waiting_ranks=[0, 2])
        yield job
    finally:
        job.close()


def page(job, path):
    reply = job.get(path + "&?"["?" not in path] + "format=json")
    assert reply.status_code == 200, reply.text
    return reply.json()


def user_lines(group, role="training"):
    return [f["text"] for thread in group["threads"] if thread["role"] == role for f in thread["frames"] if f["user"]]


def test_every_route_of_torchs_debug_server_has_a_page():
    from torch.distributed.debug._debug_handlers import default_handlers

    assert {route.path for handler in default_handlers() for route in handler.routes()} <= {
        "/",
        *(f"/{n}" for n in PAGES),
    }


@pytest.mark.parametrize("name", PAGES)
def test_each_page_is_html_or_json_for_the_job_or_one_rank(job, name):
    query = "?duration=0.1" if name in ("profile", "flame") else ""
    for prefix in ("", "/ranks/2"):
        reply = job.get(f"{prefix}/{name}{query}")
        assert (reply.status_code, reply.headers["Content-Type"]) == (200, "text/html; charset=utf-8")
        assert MARKUP not in reply.text
        assert "not-for-pages" not in reply.text
        document = page(job, f"{prefix}/{name}{query}")
        assert document["failed"] == []
        absent = "torchcomms" in name or ("nccl" in name and not torch.distributed.is_nccl_available())
        absent |= name in ("fr_dump_file", "c10d_health_check") and torch.__version__ < "2.15"
        assert document["absent"] == absent == ("This source is absent" in reply.text)


def test_stacks_put_the_odd_rank_first_and_include_loader_workers(job):
    odd, rest = job.until(lambda: len(groups := page(job, "/stacks")["groups"]) == 2 and groups)
    assert (odd["ranks"], rest["ranks"]) == ([1], [0, 2])
    assert 'gate("freeze")  # the odd line' in user_lines(odd)
    assert user_lines(rest) == ["dist.barrier()"]
    assert [thread["frames"][-1]["function"] for thread in rest["threads"] if thread["role"] == "loader"] == [
        "_worker_loop"
    ]
    assert job.get("/stacks?raw=1&ranks=0,2").text.count("in barrier") == 2


def test_flight_recorder_lines_up_subgroups_and_shows_who_is_missing(job):
    world, pair = page(job, "/fr_trace")["groups"]
    assert (world["ranks"], pair["ranks"]) == ([0, 1, 2], [0, 2])
    assert pair["collectives"][0]["calls"] == [{"ranks": [0, 2], "op": "gloo:all_reduce", "input": "Float[6]"}]
    newest = world["collectives"][0]
    assert (newest["state"], newest["pending"], newest["missing"]) == ("in flight", [0, 2], [1])
    assert {row["state"] for row in world["collectives"][1:]} == {"completed"}


def test_profile_is_a_download_in_chromes_format(job):
    trace = job.get(page(job, "/profile?duration=0.2&ranks=1")["ranks"]["1"]["download"])
    assert trace.headers["Content-Disposition"].startswith("attachment")
    assert json.loads(trace.content)["traceEvents"]


def test_a_trace_is_kept_for_its_own_time_whatever_was_taken_before_or_after(monkeypatch):
    kept = profiles.Profiles()

    async def kept_at(*times):
        now, listed = 0.0, []
        monkeypatch.setattr(asyncio.get_running_loop(), "time", lambda: now)
        kept.keep({0: b"{}", 1: b"{}"})
        now = 0.5 * profiles.KEPT_SECONDS
        kept.keep({0: b"{}"})
        for share in times:
            now = share * profiles.KEPT_SECONDS
            for _ in range(2):  # a timer that is due runs after this task's next turn
                await asyncio.sleep(0)
            listed.append(sorted(kept.traces))
        return listed

    assert asyncio.run(kept_at(0.75, 1.25, 1.75)) == [[0, 1], [0], []]


def test_earlier_traces_give_way_to_new_ones_only_for_room(monkeypatch):
    monkeypatch.setattr(profiles, "MAX_KEPT_BYTES", 10)
    kept = profiles.Profiles()

    async def keep(*takes):
        return [(kept.keep(taken), sorted(kept.traces)) for taken in takes]

    takes = ({0: b"aaaa", 1: b"bbbb"}, {}, {0: b"c" * 11}, {2: b"dddd", 3: b"e" * 7})
    assert asyncio.run(keep(*takes)) == [([0, 1], [0, 1]), ([], [0, 1]), ([], [0, 1]), ([2], [1, 2])]


def test_every_page_fits_a_phone_and_keeps_the_chosen_ranks(job, browser):
    with visit(browser, job.url, viewport=PHONE) as tab:
        for path in ("", "ranks/0/", "report", "incidents"):
            tab.goto(f"{job.url}/{path}")
            assert_fits_a_phone(tab)
        for name in [*PAGES, "timeline", "stacks&raw=1"]:
            name, _, more = name.partition("&")
            more = "duration=0.1" if name in ("profile", "flame") else more
            tab.goto(f"{job.url}/{name}?ranks=0-1&{more}")
            assert "of ranks 0-1" in tab.inner_text("h1")
            for link in tab.locator("h1 a").all():
                assert ("ranks=0-1" in link.get_attribute("href")) == (link.inner_text() != "all ranks"), name
            for form in tab.locator("main form:not([method=post])").all():
                assert form.locator("[name=ranks]").input_value() == "0-1", name
            assert_fits_a_phone(tab)


def test_store_shows_keys_and_masks_secrets(job):
    keys = page(job, "/tcpstore")["keys"]
    assert [value for key, value in keys.items() if key.endswith(MARKUP)] == [repr(MARKUP.encode())]
    assert [value for key, value in keys.items() if key.endswith("hub_token")] == ["***"]
    assert "distobs/aggregator" not in keys  # a job on one node has no need to publish its token


def test_a_scripts_own_handler_can_be_called(job):
    assert job.get("/ranks/2/handler/echo?word=a%26b", method="POST").text == "2 got a&b"
    assert job.get("/ranks/2/handler/nothing").status_code == 404


@pytest.mark.parametrize(
    ("path", "argument"),
    [
        ("/stacks?ranks=7", "ranks"),
        ("/stacks?ranks=2-1", "ranks"),
        ("/stacks?ranks=%D9%A1", "ranks"),
        ("/stacks?rank=1", "rank"),
        ("/stacks?format=xml", "format"),
        ("/profile?duration=nan", "duration"),
        ("/profile?duration=61", "duration"),
        ("/pyspy_dump?subprocesses=maybe", "subprocesses"),
        ("/metrics?level=galaxy", "level"),
        ("/fr_trace?timeout=-1", "timeout"),
        ("/ranks/two/stacks", "rank"),
    ],
)
def test_a_bad_query_is_a_400_that_names_the_argument(job, path, argument):
    reply = job.get(path)
    assert (reply.status_code, reply.headers["Content-Type"].split(";")[0]) == (400, "text/plain")
    assert f"bad argument '{argument}'" in reply.text


def test_a_browser_can_follow_every_link_without_errors_or_other_hosts(job, browser):
    with visit(browser, job.url) as tab:
        listed = tab.locator("#pages a").evaluate_all("links => links.map(link => link.pathname.slice(1))")
        assert {name for name in PAGES if not name.endswith("_json")} <= set(listed)
        for label in tab.locator("nav a").all_text_contents():
            if not tab.locator("nav").count():  # the metrics are plain text
                tab.go_back()
            if not tab.is_visible(f"nav >> text='{label}'"):
                tab.click("nav summary")
            with tab.expect_navigation() as navigation:
                tab.click(f"nav >> text='{label}'")
            assert navigation.value.ok
            assert not tab.locator("img").count()
            if label in ("Stacks", "TCPStore"):
                assert MARKUP in tab.text_content("main")


def test_frozen_ranks_still_show_their_stacks_and_metrics(job):
    page(job, "/profile?duration=0.1")
    job.open_gate("freeze")
    os.kill(job.said[2]["pid"], signal.SIGSTOP)
    job.until(lambda: "held the GIL" in job.get("/ranks/1/handler/echo", headers={"X-Distobs-Timeout": "0.2"}).text)
    stacks = page(job, "/stacks")
    assert stacks["responded"] == 3
    assert user_lines(stacks["groups"][0]) == ["ctypes.PyDLL(None).sleep(600)  # holds the GIL"]
    assert job.metrics().per_rank("steps_total") == [3] * 3
    timeouts = job.metrics().value("fetch_failures_total", endpoint="fr_trace_json", reason="timeout") or 0
    assert "PARTIAL DATA: 2/3 workers responded" in job.get("/fr_trace").text
    assert [group["unknown"] for group in page(job, "/fr_trace")["groups"]] == [[2], [2]]
    assert page(job, "/ranks/2/tcpstore")["keys"]  # torchrun hosts it
    assert page(job, "/ranks/2/profile?duration=0.1")["earlier"].keys() >= {"0", "1"}
    assert page(job, "/wait_counters")["failed"] == [
        {"rank": 2, "reason": "timeout", "message": "the rank's process is stopped"}
    ]
    # The incident that the stopped rank causes asks it too, at a moment of its own.
    assert job.metrics().value("fetch_failures_total", endpoint="fr_trace_json", reason="timeout") > timeouts
