"""The committed dashboards, and their queries as Grafana would send them."""

import json
import re
from pathlib import Path

FOLDER = Path(__file__).resolve().parents[2] / "dashboards"
BOARDS = {path.stem.removeprefix("distobs-"): json.loads(path.read_text()) for path in sorted(FOLDER.glob("*.json"))}
PANELS = {
    f"{name}/{panel['title']}": panel
    for name, board in BOARDS.items()
    for panel in board["panels"]
    if panel["type"] != "row"
}


def filled(expression, **variables):
    return re.sub(r"\$([a-z_]+)", lambda match: variables[match[1]], expression)


def word(settings, code):
    """What the value mappings of a panel or a column make of a number."""
    return settings["mappings"][0]["options"][f"{code:g}"]["text"]


def column_settings(panel, heading):
    overrides = (each for each in panel["fieldConfig"]["overrides"] if each["matcher"]["options"] == heading)
    return {item["id"]: item["value"] for override in overrides for item in override["properties"]}


class Viewer:
    """Looks at a time range, through a real Prometheus. It imitates Grafana's legends, mappings and joins."""

    def __init__(self, query, start, end, **variables):
        self._query, self._start, self._end = query, start, end
        self.variables = {"job": ".+", "runs": ".+", "rank": ".+", "__rate_interval": "8s"}
        self.variables |= {"namespaces": ".*", "namespace": "", "address": "", "__interval": "15s"} | variables
        self.variables["__range"] = f"{end - start:.0f}s"

    def ask(self, expression, api="query_range"):
        times = {"time": self._end} if api == "query" else {"start": self._start, "end": self._end, "step": 1}
        return self._query(filled(expression, **self.variables), api, wait=False, **times)

    def answer(self, target):
        return self.ask(target["expr"], "query" if target.get("instant") else "query_range")

    def pages(self):
        """The values of the variable that the links to a run's pages begin with."""
        (variable,) = (each for each in BOARDS["job"]["templating"]["list"] if each["name"] == "pages")
        answer = self.ask(variable["query"].removeprefix("query_result"), "query")
        return [series["metric"]["url"] for series in answer]

    def figure(self, name):
        (series,), settings = self.answer(PANELS[name]["targets"][0]), PANELS[name]["fieldConfig"]["defaults"]
        return word(settings, float(series["value"][1])) if "mappings" in settings else float(series["value"][1])

    def lines(self, name):
        """The values of each line, by its legend."""
        found, settings = {}, PANELS[name]["fieldConfig"]["defaults"]
        for target in PANELS[name]["targets"]:
            for series in self.answer(target):
                labels = {"namespace": ""} | series["metric"]
                legend = re.sub(r"\{\{(\w+)\}\}", r"{\1}", target["legendFormat"]).format(**labels).strip()
                assert legend not in found, f"two lines of {name} are called {legend}"
                values = [float(value) for _, value in series["values"]]
                found[legend] = [word(settings, value) for value in values] if "mappings" in settings else values
        return found

    def latest(self, name):
        return {legend: values[-1] for legend, values in self.lines(name).items()}

    def rows(self, name):
        panel = PANELS[name]
        options, answers = panel["transformations"][1]["options"], [self.answer(each) for each in panel["targets"]]
        labels = [set(series["metric"]) for answer in answers for series in answer]
        keys, rows = sorted(set.intersection(*labels)) if labels else [], {}
        for target, answer in zip(panel["targets"], answers, strict=True):
            field = f"Value #{target['refId']}" if len(answers) > 1 else "Value"
            for series in answer:
                row = rows.setdefault(tuple(series["metric"][key] for key in keys), {})
                assert field not in row, f"{name} has two values for one cell"
                row |= series["metric"] | {field: float(series["value"][1])}

        def cell(field, value):
            settings = column_settings(panel, heading := options["renameByName"][field])
            return heading, word(settings, value) if "mappings" in settings else value

        return [
            dict(cell(*pair) for pair in row.items() if pair[0] not in options["excludeByName"])
            for _, row in sorted(rows.items())
        ]
