"""Many clients, slow ones and oversized requests. The crowd meets a real job; the rest, a server with lowered limits."""

import asyncio
import contextlib
import gzip
import resource
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from aiohttp import web

from distobs.aggregator.cluster import process_limits
from distobs.web import client_limits as clients
from distobs.web import middlewares
from distobs.web.access import Level
from distobs.web.endpoint import Endpoint
from distobs.web.routes import api
from support.fleet import Fleet
from support.jobs import PATIENCE_SECONDS, Job, http, torchrun, until

TRAINING = """
import distobs
dist.init_process_group("gloo")
for labels in ({"a": "x" * 128}, {"a": "x" * 129}, dict.fromkeys("abcdefgh", 1), dict.fromkeys("abcdefghi", 1)):
    distobs.gauge("labelled").set(1, **labels)
torch.manual_seed(0)
model = nn.parallel.DistributedDataParallel(nn.Linear(4, 4))
optimizer, done = torch.optim.SGD(model.parameters(), lr=0.01), torch.zeros(1)
while not done:
    model(torch.ones(4)).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    time.sleep(0.05)
    done += os.path.exists("end.gate")
    dist.all_reduce(done)
dist.destroy_process_group()
"""
LARGE = 24 << 20  # more than the kernel's buffers take


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("job"), TRAINING, torchrun(2))
    try:
        job.metrics(lambda metrics: len(metrics.per_rank("steps_total")) == 2)
        yield job
    finally:
        job.close()


@pytest.fixture
def connect():
    """Opens a connection that says these bytes, and reads nothing unless the test does."""
    with contextlib.ExitStack() as stack:

        def opened(port, said=b"", source="127.0.0.1"):
            client = stack.enter_context(socket.socket())
            client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            client.settimeout(PATIENCE_SECONDS)
            client.bind((source, 0))
            client.connect(("127.0.0.1", port))
            client.sendall(said)
            return client

        yield opened


def asking(path, method="GET", *headers):
    return "\r\n".join([f"{method} {path} HTTP/1.1", "Host: localhost", *headers, "", ""]).encode()


def status(client):
    return int(client.recv(12, socket.MSG_WAITALL)[9:])


def received(client):
    """How many bytes come before the server hangs up."""
    count = 0
    with contextlib.suppress(ConnectionResetError):
        while part := client.recv(1 << 20):
            count += len(part)
    return count


@pytest.mark.parametrize(
    ("path", "reason"),
    [
        ("/stacks?ranks=" + "0," * 2048 + "0", "longer than 4096 characters"),
        ("/metrics?ranks=0-999999999", "no rank 999999999"),
        ("/profile?duration=61", "up to 60"),
        ("/profile?duration=nan", "up to 60"),
        ("/flame?duration=31", "up to 30"),
        ("/stacks?timeout=301", "up to 300"),
        ("/ranks/0/handler/" + "n" * 101, "up to 100 letters"),
        ("/healthz?" + "x" * 8200, "8190"),
    ],
    ids=lambda text: text[:28],
)
def test_an_argument_over_its_limit_is_refused_with_the_limit(job, path, reason):
    reply = job.get(path)
    assert (reply.status_code, reason in reply.text) == (400, True), reply.text


def test_a_large_body_is_refused_before_it_is_sent_and_however_it_is_packed(job, connect):
    path, body = "/ranks/0/handler/ping", bytes(middlewares.MAX_BODY_BYTES + 1)
    assert status(connect(job.port, asking(path, "POST", f"Content-Length: {len(body)}"))) == 413
    assert http(job.url + path, "POST", data=iter([body])).status_code == 413
    packed = {"data": gzip.compress(body), "headers": {"Content-Encoding": "gzip"}}
    assert http(job.url + path, "POST", **packed).status_code == 413


def test_labels_over_their_limits_are_dropped_counted_and_named(job):
    metrics = job.metrics()
    assert sorted(len(sample.labels["a"]) for sample in metrics.find("labelled", rank=0)) == [1, 128]
    assert metrics.per_rank("user_updates_dropped_total") == [2, 2]
    job.logged("the limit is 8 labels of 128 characters")


def test_a_job_trains_on_under_200_clients_at_once_with_slow_ones_among_them(job, connect):
    paths = ["/", "/metrics", "/stacks", "/api/v1/ranks", "/collectives", "/timeline", "/healthz", "/wait_counters"]
    slow = [
        b"",
        asking("/metrics")[:-2],
        asking("/ranks/0/handler/ping", "POST", "Content-Length: 1000") + b"x",
        asking("/metrics") * 20,  # and never reads
    ]
    for said in slow * 15:
        connect(job.port, said)
    crowd = [connect(job.port) for _ in range(140)]
    for number, client in enumerate(crowd):
        client.sendall(asking(paths[number % len(paths)]))
    assert {status(client) for client in crowd} == {200}
    steps = min(job.metrics().per_rank("steps_total"))
    job.metrics(lambda metrics: min(metrics.per_rank("steps_total")) > steps)
    job.finish()
    assert all("labelled" in line for line in job.warnings()) and "CRITICAL" not in job.log


@pytest.fixture
def serve(monkeypatch):
    """The real server, with a page that waits for the test and one that is large."""
    release, entered = threading.Event(), []

    async def held(request):
        entered.append(request)
        while not release.is_set():
            await asyncio.sleep(0.02)
        return web.Response()

    async def large(request):
        return web.Response(body=bytes(LARGE))

    async def echo(request):
        return web.Response(body=await request.read())

    routes = {"/held": held, "/large": large, "/echo": echo}
    added = [Endpoint(path, each, Level.CALL, methods=("GET", "POST")) for path, each in routes.items()]
    monkeypatch.setattr(api, "ROUTES", api.ROUTES + added)
    with contextlib.ExitStack() as stack:

        def start(**limits):
            for name, value in {"SWEEP_SECONDS": 0.05, **limits}.items():
                monkeypatch.setattr(clients, name, value)
            fleet = stack.enter_context(Fleet(8))
            stack.callback(release.set)
            fleet.release, fleet.entered, fleet.open = release, entered, fleet.service.server._runner.server
            return fleet

        yield start


def link(fleet, connect):
    headers = ["Connection: Upgrade", "Upgrade: websocket", "Sec-WebSocket-Version: 13"]
    headers += [f"Sec-WebSocket-Key: {'A' * 22}==", f"Authorization: Bearer {fleet.service.read_token}"]
    return connect(fleet.port, asking("/api/v1/link", "GET", *headers))


@pytest.mark.parametrize(
    ("limit", "said"),
    [
        ("REQUEST_SECONDS", b""),
        ("REQUEST_SECONDS", asking("/healthz")[:-2]),
        ("REQUEST_SECONDS", asking("/echo", "POST", "Content-Length: 2") + b"x"),
        ("IDLE_SECONDS", asking("/healthz") + b"GET /hea"),
        ("IDLE_SECONDS", asking("/healthz", "POST")),
        ("UNREAD_SECONDS", asking("/large")),
    ],
    ids=["silent", "half a head", "half a body", "half a second request", "after a 405", "never reads"],
)
def test_a_slow_client_is_hung_up_on_but_no_link_or_slow_page(serve, connect, limit, said):
    fleet = serve(**dict.fromkeys(["REQUEST_SECONDS", "IDLE_SECONDS", "UNREAD_SECONDS"], 1e6) | {limit: 0.5})
    agent, patient = link(fleet, connect), connect(fleet.port, asking("/held"))
    assert status(agent) == 101
    client = connect(fleet.port, said)
    assert status(connect(fleet.port, asking("/healthz", "GET", "Connection: close"))) == 200
    until(lambda: len(fleet.open.connections) == 2, "the slow client's end")
    assert received(client) < LARGE
    fleet.release.set()
    assert status(patient) == 200


def test_idle_connections_make_way_for_new_ones_and_links_do_not_count(serve, connect):
    fleet = serve(MAX_CONNECTIONS=10, REQUEST_SECONDS=1e6)
    assert {status(link(fleet, connect)) for _ in range(30)} == {101}
    idle = [connect(fleet.port) for _ in range(40)]
    assert [received(client) for client in idle[:30]] == [0] * 30
    until(lambda: len(fleet.open.connections) == 30 + 10)
    assert [http(fleet.url + path).status_code for path in ("/healthz", "/metrics?level=job")] == [200, 200]
    assert status(link(fleet, connect)) == 101


def test_unread_replies_are_dropped_oldest_first_when_they_pass_their_limit(serve, connect):
    fleet = serve(MAX_UNSENT_BYTES=2 * LARGE, UNREAD_SECONDS=1e6)
    readers = []
    for _ in range(5):
        readers.append(connect(fleet.port, asking("/large", "GET", "Connection: close")))
        assert status(readers[-1]) == 200
    for client in readers:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 20)
    with ThreadPoolExecutor(5) as pool:
        assert [count > LARGE for count in pool.map(received, readers)] == [False, False, True, True, True]


def test_a_crowd_on_the_pages_is_refused_and_keeps_out_no_probe_scrape_or_agent(serve, connect):
    fleet = serve(MAX_AT_ONCE=clients.MAX_AT_ONCE | {"pages": 6}, MAX_PER_ADDRESS={"pages": 4})
    held = [connect(fleet.port, asking("/held")) for _ in range(4)]
    until(lambda: len(fleet.entered) == 4)
    refusal = http(fleet.url + "/api/v1/status")
    assert (refusal.status_code, refusal.headers["Retry-After"]) == (429, "1")
    assert "4 pages at once for one address" in refusal.text
    held += [connect(fleet.port, asking("/held"), "127.0.0.2") for _ in range(2)]
    until(lambda: len(fleet.entered) == 6)
    assert status(connect(fleet.port, asking("/api/v1/status"), "127.0.0.3")) == 429
    assert {http(fleet.url + path).status_code for path in ("/healthz", "/readyz", "/metrics?level=job")} == {200}
    assert status(link(fleet, connect)) == 101
    fleet.release.set()
    assert {status(client) for client in held} == {200}
    assert http(fleet.url + "/api/v1/status").status_code == 200


def test_bundles_and_links_have_limits_of_their_own(serve, connect):
    fleet = serve(MAX_AT_ONCE=clients.MAX_AT_ONCE | {"bundles": 0, "links": 2})
    paths = ["/api/v1/incident", "/incidents/incident-001.zip", "/api/v1/status"]
    assert [http(fleet.url + path).status_code for path in paths] == [429, 429, 200]
    assert [status(link(fleet, connect)) for _ in range(3)] == [101, 101, 429]


def test_the_server_takes_the_descriptors_that_a_large_jobs_links_need(serve):
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, before[1]))
    process_limits.raise_descriptor_limit.cache_clear()
    try:
        serve()
        wanted = clients.MAX_AT_ONCE["links"] + clients.MAX_CONNECTIONS
        assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] >= min(wanted, before[1])
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)
