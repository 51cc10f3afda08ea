"""The dashboards in Grafana's own libraries, in Chromium, on a real Prometheus.

The libraries run the variables, queries, transformations, mappings, units and links. Grafana's server cannot be had,
so `Grafana._backend` does its part: it fills in the intervals, asks Prometheus, and names the series.
"""

import contextlib
import json
import os
import re
from pathlib import Path
from urllib.parse import parse_qsl, urlencode, urlsplit

import pytest
import yaml

from support.dashboards import BOARDS, FOLDER, PANELS
from support.jobs import PATIENCE_SECONDS
from support.servers.browser import chromium, visit

LIBRARIES = FOLDER.parent / ".tools" / "grafana.js"
RATE_INTERVAL = "8s"


@contextlib.contextmanager
def grafana(folder, query):
    """`query` is what `prometheus` yields."""
    if not LIBRARIES.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Grafana's libraries are missing: tests/get_servers.sh")
    scripts = (LIBRARIES, Path(__file__).with_name("dashboard.js"))
    page = folder / "grafana.html"
    head = '<meta charset="utf-8"><script>grafanaBootData = {settings: {}, user: {}, navTree: []}</script>'
    page.write_text(head + "".join(f'<script src="{each.as_uri()}"></script>' for each in scripts))
    with chromium() as browser, visit(browser, page.as_uri(), within="file://", expected=["LoggerRegistry"]) as tab:
        yield Grafana(tab, query)


class Grafana:
    """One tab, with one dashboard open. Whatever changes variables returns them, each with `value` and `options`."""

    def __init__(self, tab, query):
        self._tab, self._query = tab, query
        self.step, self.rate_interval = 1, RATE_INTERVAL
        tab.expose_function("backend", self._backend)
        (source,) = yaml.safe_load(next(FOLDER.glob("provisioning/datasources/*")).read_text())["datasources"]
        self._call("connect", source | {"id": 1, "meta": {"id": "prometheus"}})

    def _call(self, function, *arguments):
        late = f"new Promise((_, fail) => setTimeout(fail, {1000 * PATIENCE_SECONDS}, '{function} has timed out'))"
        return self._tab.evaluate(
            f"given => Promise.race([{function}(...JSON.parse(given)), {late}])", json.dumps(arguments)
        )

    def open(self, board, start, end, **variables):
        """`board` is a name, or the JSON. The variables are given as in an address."""
        search = {"from": round(start * 1000), "to": round(end * 1000)}
        search |= {f"var-{name}": value for name, value in variables.items()}
        return self._call("openDashboard", BOARDS[board] if isinstance(board, str) else board, urlencode(search, True))

    def follow(self, link):
        url = urlsplit(link)
        (board,) = (each for each in BOARDS.values() if url.path.split("/")[:3] == ["", "d", each["uid"]])
        return self._call("openDashboard", board, url.query)

    def type_into(self, variable, text):
        return self._call("typeInto", variable, text)

    def refresh(self):
        return self._call("refresh")

    def links(self):
        return self._call("dashboardLinks")

    def annotations(self):
        return self._call("annotations")

    def panel(self, panel):
        """By its name or its JSON. What comes back has passed `check`."""
        panel = PANELS[panel] if isinstance(panel, str) else panel
        shown = self._call("showPanel", panel)
        check(panel, shown)
        return shown

    def rows(self, panel):
        fields = self.panel(panel)["fields"]
        columns = [[(field["name"], cell) for cell in field["cells"]] for field in fields]
        return [dict(row) for row in zip(*columns, strict=True)]

    def _backend(self, url, body):
        given = json.loads(body)
        if "/resources/api/v1/" not in url:
            start, end = int(given["from"]) / 1000, int(given["to"]) / 1000
            return {"results": {each["refId"]: self._result(each, start, end) for each in given["queries"]}}
        address = urlsplit(url)
        given |= dict(parse_qsl(address.query))
        api = address.path.partition("/api/v1/")[2]
        answer = self._query(given.pop("query", ""), api, wait=False, **given)
        return {"status": "success", "data": {"resultType": "vector", "result": answer} if api == "query" else answer}

    def _result(self, target, start, end):
        try:
            return {"frames": self._frames(target, start, end)}
        except (AssertionError, KeyError) as error:
            return {"status": 400, "error": repr(error)}

    def _frames(self, target, start, end):
        intervals = {"range": f"{end - start:.0f}s", "rate_interval": self.rate_interval, "interval": f"{self.step}s"}
        expression = re.sub(r"\$__(\w+)", lambda match: intervals[match[1]], target["expr"])
        if target.get("instant"):
            answer = self._query(expression, "query", wait=False, time=end)
        else:
            first = end - (end - start) // self.step * self.step
            answer = self._query(expression, "query_range", wait=False, start=first, end=end, step=self.step)
        meta = {"custom": {"resultType": "vector" if target.get("instant") else "matrix"}}
        meta["executedQueryString"] = f"Expr: {expression}\nStep: {self.step}s"
        schema = {"refId": target["refId"], "meta": meta, "fields": []}
        return [_frame(schema, target, series) for series in answer] or [{"schema": schema, "data": {"values": []}}]


def _frame(schema, target, series):
    labels, points = series["metric"], series.get("values") or [series["value"]]
    legend = re.sub(r"\{\{\s*(.+?)\s*\}\}", lambda match: labels.get(match[1], ""), target.get("legendFormat", ""))
    value = {"name": labels.get("__name__", "Value"), "type": "number", "labels": labels}
    value["config"] = {"displayNameFromDS": legend} if legend else {}
    return {
        "schema": schema | {"fields": [{"name": "Time", "type": "time", "config": {}}, value]},
        "data": {"values": [[round(at * 1000) for at, _ in points], [float(number) for _, number in points]]},
    }


def check(panel, shown):
    """What must hold of any panel, on any data."""
    title, names = panel["title"], [field["name"] for field in shown["fields"]]
    assert len(set(names)) == len(names), f"{title} has two fields of one name: {names}"
    for field in shown["fields"]:
        for cell in (each for each in field["cells"] if each["value"] not in (None, "")):
            if field["is_mapped"]:
                assert re.fullmatch("[a-z ]+", cell["text"]), f"{title} has no word for {cell['value']}"
            for link in cell["links"]:
                assert re.fullmatch(r"(https?://[^/]|/d/)[^{} ]+", link), f"{title} has the broken link {link}"
                assert not re.search(r"undefined|\$\w|/ranks/$", link), f"{title} has the broken link {link}"
    if panel["type"] == "table" and names:
        assert shown["frames"] == 1, f"{title} is not merged into one table"
        (organize,) = (each["options"] for each in panel["transformations"] if each["id"] == "organize")
        order = organize["indexByName"]
        headings = [organize["renameByName"][name] for name in sorted(order, key=order.get)]
        assert names == [each for each in headings if each in names], f"{title} has the columns {names}"
        named = [each["matcher"]["options"] for each in panel["fieldConfig"]["overrides"]]
        named += [each["displayName"] for each in panel["options"]["sortBy"]]
        assert set(named) <= set(headings), f"{title} styles or sorts a column that it lacks"
    if panel["type"] == "state-timeline":
        assert len(names) <= panel["options"]["perPage"], f"{title} puts some of its {len(names)} rows on page 2"
    if panel["type"] == "stat":
        assert len(shown["figures"]) == 1, f"{title} shows several figures"
