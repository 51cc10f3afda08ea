"""The webhook's formats and its delivery, against stand-ins on loopback. No real service is asked or looked up."""

import asyncio
import base64
import json
import socket
import ssl
import subprocess
import time
from email.utils import formatdate
from pathlib import Path
from unittest import mock
from urllib.parse import quote

import pytest
from msgspec.structs import replace

from distobs import config
from distobs.aggregator import roles
from distobs.aggregator.incidents import bundle
from distobs.aggregator.watch.webhook import formats, request, sender
from distobs.aggregator.watch.webhook.message import Message
from distobs.diagnosis import diagnose
from distobs.model.findings import Finding, Place
from distobs.model.snapshot import Ending
from distobs.protocol.wire import Welcome
from distobs.service.follower import Follower
from support.histories import STEPS, Instruction, Program, snapshot
from support.jobs import PATIENCE_SECONDS, need
from support.ports import free_port
from support.replay import Replay
from support.servers.webhooks import PATH, ROUTING_KEY, SERVICES, PagerDuty, Receiver
from support.simulated_node import node as node

PAGES = "https://pages.example/train"
FINDING = Finding(
    kind="rank_died",
    severity="critical",
    ranks=[1],
    summary="Rank 1 raised ValueError in step 7",
    evidence=["Ranks 0, 2 wait for it."],
    advice="Mend the exception.",
    where=[Place(1, "/src/train.py", 42, "main", "loss = model(batch)")],
)
MESSAGE = Message("otter", FINDING, incident="/out/1.zip", command="distobs doctor /out/1.zip", url=PAGES)
MARKUP = (
    "<!channel> <@U123> @everyone @here <at>Ann</at> ``` ```` *bold* __init__ [here](https://elsewhere.example) "
    "<https://elsewhere.example|here> {{DATE(2017-02-14T06:08:39Z)}} {{{TIME(2017-02-14T06:08:39Z)}}} &amp; `"
)
each_service = pytest.mark.parametrize("name", SERVICES)


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(sender, "PAUSES_SECONDS", (0.0,) * len(sender.PAUSES_SECONDS))


def variables(url, name="auto", **more):
    return {"DISTOBS_WEBHOOK": url, "DISTOBS_WEBHOOK_FORMAT": name, "DISTOBS_WEBHOOK_KEY": ROUTING_KEY, **more}


def deliver(url, *messages, name="auto", seconds=PATIENCE_SECONDS, **more):
    """Returns the warnings."""
    warnings = []

    async def send():
        webhook = sender.Webhook(config.load(variables(url, name, **more)), warnings.append)
        for message in messages or [MESSAGE]:
            webhook.post(message)
        await webhook.flush(seconds)

    asyncio.run(send())
    return warnings


def shown(name, *messages):
    with SERVICES[name]() as service:
        assert deliver(service.url, *messages, name=name) == []
    return service.shown


def saying(text, lines=1):
    where = [Place(1, f"{text}.py", 42, "main", text)]
    finding = replace(FINDING, summary=text, evidence=[text] * lines, where=where, hosts=[text])
    return Message(text[:128], finding, command=text, url=PAGES)


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("https://hooks.slack.com/services/T1/B2/x", "slack"),
        ("https://HOOKS.slack-gov.com:443/services/T1/B2/x", "slack"),
        ("https://discord.com/api/webhooks/1/x?thread_id=2", "discord"),
        ("https://canary.discordapp.com/api/v10/webhooks/1/x", "discord"),
        ("https://prod-1.westus.logic.azure.com:443/workflows/1/triggers/manual/paths/invoke?sig=x", "teams"),
        ("https://default1.2a.environment.api.powerplatform.com/powerautomate/automations/direct/x", "teams"),
        ("https://events.pagerduty.com/v2/enqueue", "pagerduty"),
        ("https://events.eu.pagerduty.com/v2/enqueue", "pagerduty"),
        ("https://hooks.slack.com/triggers/T1/2/x", "json"),
        ("https://events.pagerduty.com/integration/x/enqueue", "json"),
        ("https://hooks.slack.com.example/services/T1/B2/x", "json"),
        ("https://relay.example/a.logic.azure.com/x", "json"),
    ],
)
def test_the_url_chooses_the_format_unless_a_setting_does(url, name):
    assert config.webhook_format(config.load(variables(url))) == name
    assert config.webhook_format(config.load(variables(url, "Teams"))) == "teams"


def test_pagerduty_without_a_good_key_is_refused_at_the_start_and_the_key_is_not_quoted():
    with pytest.raises(config.SettingError, match="needs DISTOBS_WEBHOOK_KEY"):
        config.load({"DISTOBS_WEBHOOK": "http://127.0.0.1/relay", "DISTOBS_WEBHOOK_FORMAT": "pagerduty"})
    with pytest.raises(config.SettingError, match=r"32 letters and digits$"):
        config.load({"DISTOBS_WEBHOOK_KEY": ROUTING_KEY[1:]})


def test_a_job_with_only_pagerdutys_url_is_watched_and_one_node_says_what_is_missing(tmp_path):
    with Replay(tmp_path, DISTOBS_WEBHOOK="https://events.pagerduty.com/v2/enqueue") as run:
        assert run.watch.webhook is None
        run.job.role = roles.NODE
        assert sender.webhook_of(run.job, run.warnings.append) is None
    (warning,) = run.warnings
    assert "set DISTOBS_WEBHOOK_KEY" in warning


def test_discord_is_asked_to_confirm_and_an_address_for_slacks_format_still_works():
    address = formats.Discord().address("http://127.0.0.1/api/webhooks/1/x/slack?thread_id=2")
    assert address == "http://127.0.0.1/api/webhooks/1/x?thread_id=2&wait=true"


@each_service
def test_a_post_has_the_line_the_advice_and_a_link(name):
    (post,) = shown(name, MESSAGE)
    assert "distobs otter: CRITICAL Rank 1 raised ValueError in step 7" in post.text
    assert "train.py:42 in main: loss = model(batch)" in post.text and FINDING.advice in post.text
    assert name == "json" or (FINDING.evidence[0] in post.text and MESSAGE.command in post.text)
    assert post.links == [PAGES]


@pytest.mark.parametrize("name", ["slack", "discord", "teams", "pagerduty"])
def test_the_stand_ins_refuse_the_plain_json(name):
    with SERVICES[name]() as service:
        assert "HTTP 400" in deliver(service.url, name="json")[0]


def test_any_other_url_gets_the_released_fields():
    with Receiver() as service:
        deliver(service.url, MESSAGE, Message("otter", FINDING, cleared=True))
    found, cleared = (json.loads(each.body) for each in service.requests)
    assert (found["event"], found["run_id"], found["incident"]) == ("found", "otter", "/out/1.zip")
    assert found["text"].splitlines()[0] == f"distobs otter: CRITICAL {FINDING.summary}"
    assert found["finding"]["where"][0]["line"] == 42
    assert (cleared["event"], cleared["text"]) == ("cleared", f"distobs otter: cleared: {FINDING.summary}")


@pytest.mark.parametrize("host", ["prod-1.westus.logic.azure.com", "default1.2a.environment.api.powerplatform.com"])
def test_a_workflow_that_may_be_the_users_own_gets_the_released_fields_beside_the_card(host):
    def written(name):
        return formats.format_for(config.load(variables(f"https://{host}/workflows/1", name))).write(MESSAGE)

    assert written("auto") == written("json") | written("teams")
    assert written("json").keys().isdisjoint(written("teams"))


@each_service
def test_the_users_text_stays_text(name):
    (post,) = shown(name, saying(MARKUP))
    assert (post.markup, post.links) == ("", [PAGES])
    if name == "json":
        assert not any(mention in post.text for mention in ("<!", "<@", "@here", "@everyone"))
    else:
        assert MARKUP in post.text.replace("\u200b", "")


@each_service
@pytest.mark.parametrize("character", ["x", "`", "{", "&", '"', "\U0001f525", "\x1b", "\n"])
def test_long_text_is_cut_to_the_services_limits_and_crowds_nothing_out(name, character):
    (post,) = shown(name, saying(character * 5000, lines=50))
    assert (post.markup, post.links) == ("", [PAGES])
    assert FINDING.advice in post.text and post.text.lstrip().startswith("distobs ")


@each_service
def test_the_findings_of_all_recorded_faults_are_accepted(name):
    bundles = sorted(Path(__file__).parents[1].glob("bundles/*.zip"))[::4]
    findings = [each for path in bundles for each in diagnose(bundle.read(path).snapshot).findings]
    posts = shown(name, *(Message("otter", finding) for finding in findings))
    assert len(posts) == len(findings) > 10
    assert not any(post.markup for post in posts)


def stalled(seconds, rank=0):
    """For no seconds, the ranks are training."""
    code = [Instruction("all_reduce", "0", line, step) for step in range(STEPS) for line in (10, 20)]
    program = Program({"0": [0, 1, 2]}, {n: list(code) for n in range(3)}, False, dict.fromkeys(range(3), 0))
    if not seconds:
        return snapshot(program, rounds=6, idle=0.0)
    program.host_stops[rank] = 10
    return snapshot(program, idle=seconds)


@pytest.fixture
def paged(tmp_path):
    with PagerDuty() as service:
        settings = variables(service.url, "pagerduty", DISTOBS_HANG_AFTER="60", DISTOBS_PUBLIC_URL=PAGES)
        with Replay(tmp_path, **settings) as run:
            yield run, service
        assert run.warnings == []


def severities(payloads):
    return [payload["severity"] for payload in payloads]


def test_a_stall_pages_again_when_it_becomes_critical_and_is_resolved_when_it_clears(paged):
    run, service = paged
    run.show(stalled(20))
    assert severities(service.open.values()) == ["warning"] and service.shown[0].links == [PAGES]
    run.show(stalled(70), after=50)
    assert severities(service.open.values()) == ["critical"]
    run.show(stalled(0))
    assert (severities(service.paged), service.open) == (["warning", "critical"], {})


def test_a_stall_that_gives_way_to_another_leaves_no_alert_behind(paged):
    run, service = paged
    run.show(stalled(20))
    (finding,) = run.show(stalled(21, rank=1))
    (alert,) = service.open.values()
    assert finding.summary in alert["summary"] and len(service.paged) == 2


def test_a_restart_resolves_the_last_attempts_alerts(paged):
    run, service = paged
    run.show(stalled(70))
    run.job.roster.attempt += 1
    run.show(stalled(0))
    assert (len(service.paged), service.open) == (1, {})


def test_a_node_that_finds_its_aggregator_again_resolves_the_alerts_that_it_raised_alone(paged):
    run, service = paged
    run.show(stalled(70))
    run.job.lost_aggregator = "any node"
    agent = mock.Mock(job=run.job, watch=run.watch, settings=run.job.settings)
    agent.console.is_shared = False

    async def reconnect():
        Follower(agent, mock.Mock(), mock.Mock())._welcomed(Welcome("replayed", 0, "token", "host", []))
        await run.watch.webhook.flush(PATIENCE_SECONDS)

    asyncio.run(reconnect())
    assert (len(service.paged), service.open) == (1, {})


def test_a_node_that_becomes_the_aggregator_resolves_the_alerts_that_it_raised_before(node):
    async def take_over(service):
        node.rank(1)
        agent = await node.agent(**variables(service.url, "pagerduty"))
        webhook = agent.watch.webhook
        webhook.post(MESSAGE)
        await webhook.flush(PATIENCE_SECONDS)
        assert agent.job.role is roles.NODE and service.open
        node.rank(0)
        await agent.report()
        await webhook.flush(PATIENCE_SECONDS)
        assert agent.job.role is roles.AGGREGATOR and not service.open

    with PagerDuty() as service:
        asyncio.run(take_over(service))


@pytest.mark.parametrize(("status", "left_open"), [(0, []), (1, ["critical"])])
def test_only_a_job_that_fails_leaves_an_alert_open(paged, status, left_open):
    run, service = paged
    run.show(stalled(20))
    ended = stalled(0)
    for rank, state in ended.ranks.items():
        ended.ranks[rank] = replace(state, ending=Ending(code=status if rank == 0 else 0))
    run.show(ended, final=True)
    assert service.paged and severities(service.open.values()) == left_open


@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_is_waited_for(as_date):
    until = int(time.time()) + 2
    with Receiver((429, {"Retry-After": formatdate(until, usegmt=True) if as_date else "0.5"}, "")) as service:
        assert deliver(service.url) == []
    first, second = service.requests
    assert time.time() >= until - 0.01 if as_date else second.at - first.at >= 0.5
    assert first.body == second.body


def test_retry_after_holds_back_the_next_post_too():
    with Receiver((403, {"Retry-After": "0.3"}, "")) as service:
        deliver(service.url, MESSAGE, MESSAGE)
    assert service.requests[1].at - service.requests[0].at >= 0.3


@pytest.mark.parametrize("header", ["soon", "-5", "nan", "", "Wed, 21 Oct 99999999999 07:28:00 GMT"])
def test_a_senseless_retry_after_is_ignored(header):
    with Receiver((503, {"Retry-After": header}, "")) as service:
        assert deliver(service.url) == []
    assert len(service.shown) == 1


@pytest.mark.parametrize("status", [302, 400, 401, 403, 404, 410, 413])
def test_what_can_never_succeed_is_tried_once_and_the_reply_is_shown(status):
    with Receiver((status, {"Location": "/elsewhere"}, "channel_is_archived\n\x1b[2J")) as service:
        warnings = deliver(service.url, MESSAGE, MESSAGE)
    assert warnings == [f"the webhook refused a finding: HTTP {status}: channel_is_archived \\x1b[2J"]
    assert (len(service.requests), len(service.shown)) == (2, 1)


@pytest.mark.parametrize("status", [408, 429, 500, 503])
def test_what_may_pass_is_tried_five_times(status):
    with Receiver(*[(status, {}, "busy " * 10_000)] * 5) as service:
        (warning,) = deliver(service.url)
    assert warning.startswith(f"the webhook did not take a finding in 5 tries: HTTP {status}: busy")
    assert len(service.requests) == 5 and len(warning) < 400


def test_a_reply_that_quotes_the_request_gives_no_secret_away(caplog, monkeypatch):
    signature = "query/Secret+0123"
    said = f"Cannot POST {PATH}, or {quote(PATH, safe='')} with {signature} for {ROUTING_KEY}"
    monkeypatch.setattr(sender.log, "handlers", [caplog.handler])
    with Receiver((404, {}, said)) as service:
        (warning,) = deliver(f"{service.url}?s={quote(signature, safe='')}", name="pagerduty")
    for text in (warning, caplog.text):
        assert "Cannot POST ***" in text and "Secret" not in text and ROUTING_KEY not in text


def test_what_is_unsent_at_the_end_is_counted():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        warnings = deliver(f"http://127.0.0.1:{silent.getsockname()[1]}{PATH}", MESSAGE, MESSAGE, seconds=0.1)
    assert warnings == ["2 posts to the webhook could not be sent before the end: it has not answered yet"]


def test_a_closed_port_and_a_silent_one_are_named(monkeypatch):
    assert deliver(f"http://127.0.0.1:{free_port()}{PATH}")[0].endswith("cannot be reached, connection refused")
    monkeypatch.setattr(request, "TIMEOUT_SECONDS", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert deliver(f"http://127.0.0.1:{silent.getsockname()[1]}{PATH}")[0].endswith("no answer within 0.05 s")


def test_an_untrusted_certificate_is_not_tried_again(tmp_path):
    options = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert -subj /CN=test"
    subprocess.run([need("openssl"), *options.split()], cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    with Receiver(tls=tls) as service:
        assert deliver(service.url) == ["the webhook refused a finding: its certificate is not trusted"]


def test_a_proxy_is_used_only_on_request(monkeypatch):
    with Receiver() as service, Receiver() as proxy:
        for name in ("http_proxy", "HTTP_PROXY"):
            monkeypatch.setenv(name, f"http://{proxy.address}")
        assert deliver(service.url) == []
        assert (len(service.requests), len(proxy.requests)) == (1, 0)
        assert deliver(service.url, DISTOBS_WEBHOOK_PROXY=f"http://me:password@{proxy.address}") == []
    (relayed,) = proxy.requests
    assert (len(service.requests), relayed.target) == (1, service.url)
    assert relayed.headers["Proxy-Authorization"] == f"Basic {base64.b64encode(b'me:password').decode()}"


def test_a_proxy_is_asked_for_a_tunnel_to_https_and_its_refusal_is_named():
    target = f"127.0.0.1:{free_port()}"
    with Receiver((407, {}, "")) as proxy:
        warnings = deliver(f"https://{target}{PATH}", DISTOBS_WEBHOOK_PROXY=f"http://{proxy.address}")
    assert warnings == ["the webhook refused a finding: HTTP 407 from the proxy"]
    assert [each.target for each in proxy.requests] == [target]
