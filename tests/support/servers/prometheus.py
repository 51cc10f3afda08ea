"""A real Prometheus on a free loopback port."""

import contextlib
import json
import subprocess
from functools import partial

import requests

from support.jobs import http, need, until
from support.ports import free_port

# The machine's own release, which is 2 on Debian 12, and release 3, under the names that tests/get_servers.sh gives it.
SERVERS = ("prometheus", "prometheus3")
TOOLS = ("promtool", "promtool3")


@contextlib.contextmanager
def prometheus(folder, scrape_configs, server="prometheus", rules=None):
    """Yields a function that waits until a query returns something, and returns that.

    With `wait=False` it also returns nothing. Other keywords are parameters of Prometheus's API.
    """
    config = {"global": {"scrape_interval": "1s", "scrape_timeout": "1s"}, "scrape_configs": scrape_configs}
    if rules:
        config["global"]["evaluation_interval"] = "1s"
        config["rule_files"] = [f"{rules}/*.yaml"]
    (folder / "prometheus.yml").write_text(json.dumps(config))
    address = f"127.0.0.1:{free_port()}"
    flags = [
        "--enable-feature=exemplar-storage",
        "--web.enable-remote-write-receiver",
        f"--config.file={folder}/prometheus.yml",
        f"--storage.tsdb.path={folder}/data",
    ]
    with (folder / "prometheus.log").open("w") as log:
        process = subprocess.Popen([need(server), *flags, f"--web.listen-address={address}"], stderr=log)

    def attempt(expression, api, parameters):
        with contextlib.suppress(requests.RequestException):
            reply = http(f"http://{address}/api/v1/{api}", params={"query": expression, **parameters}).json()
            assert reply["status"] == "success" and not reply.get("warnings"), (reply, expression)
            return reply["data"]["result"] if api in ("query", "query_range") else reply["data"]

    def query(expression, api="query", wait=True, **parameters):
        ask = partial(attempt, expression, api, parameters)
        return until(ask, expression) if wait else ask()

    query.address = address
    try:
        yield query
    finally:
        process.kill()
        process.wait()
