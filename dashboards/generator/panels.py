"""The kinds of panel, with this project's defaults."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any

from grafana_foundation_sdk.builders import common as parts
from grafana_foundation_sdk.builders import dashboard, heatmap, prometheus, stat, statetimeline, table, timeseries
from grafana_foundation_sdk.models import common
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

Panel = Any  # the SDK's panel builders share no base class
SOURCE = common.DataSourceRef(type_val="prometheus", uid="${datasource}")
NOTHING = "None counted"
_COLOURS = {
    "green": ("healthy", "running", "training"),
    "blue": ("starting", "finished", "ended", "startup"),
    "super-light-blue": ("compile",),
    "yellow": ("waiting", "input"),
    "orange": ("warning", "stopped", "now", "checkpoint"),
    "red": ("critical", "failed", "stalled"),
    "dark-red": ("restart",),
    "super-light-red": ("repeated",),
    "purple": ("named", "evaluation"),
}


def colour_of(word: str) -> str:
    return next((colour for colour, words in _COLOURS.items() if word in words), "gray")


def _words(words: Sequence[str]) -> list[Any]:
    results = {str(at): model.ValueMappingResult(word, colour_of(word), index=at) for at, word in enumerate(words)}
    return [model.ValueMap(results)]


def _fixed(colour: str) -> dashboard.FieldColor:
    return dashboard.FieldColor().mode(model.FieldColorModeId.FIXED).fixed_color(colour)


def link(title: str, url: str) -> dashboard.DashboardLink:
    built = dashboard.DashboardLink(title).url(url).target_blank(not url.startswith("/"))
    built.build().placement = None  # the SDK's default hides it in a menu
    return built


def _query(expression: str, legend: str = "") -> prometheus.Dataquery:
    return prometheus.Dataquery().datasource(SOURCE).expr(expression).legend_format(legend)


def _panel(panel: Panel, title: str, text: str, unit: str, queries: Sequence[prometheus.Dataquery]) -> Panel:
    targets = [query.ref_id(letter) for letter, query in zip(ascii_uppercase, queries, strict=False)]
    return panel.title(title).description(text).datasource(SOURCE).unit(unit).targets(targets).height(8)


def figure(title: str, text: str, unit: str, expression: str, words: Sequence[str] = (), alarm: str = "") -> Panel:
    """One number, or the one of `words` at that place. It takes the colour `alarm` from 1 up."""
    steps = [model.Threshold(None, "text"), *([model.Threshold(1, alarm)] if alarm else [])]
    panel = (
        _panel(stat.Panel(), title, text, unit, [_query(expression).instant()])
        .height(4)
        .graph_mode(common.BigValueGraphMode.NONE)
        .reduce_options(parts.ReduceDataOptions().calcs(["last"]))
        .thresholds(dashboard.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps(steps))
    )
    return panel.mappings(_words(words)).color_mode(common.BigValueColorMode.BACKGROUND) if words else panel


def graph(
    title: str,
    text: str,
    unit: str,
    lines: Mapping[str, str],
    stacked: bool = False,
    exemplars: bool = False,
    empty: str = "",
    words: Sequence[str] = (),
) -> Panel:
    """`lines` maps legends to queries. `empty` is shown in place of no data. Lines named in `words` get its colour."""
    queries = [_query(expression, legend).range().exemplar(exemplars) for legend, expression in lines.items()]
    panel = (
        _panel(timeseries.Panel(), title, text, unit, queries)
        .legend(parts.VizLegendOptions().show_legend(True))
        .tooltip(parts.VizTooltipOptions().mode(common.TooltipDisplayMode.MULTI).sort(common.SortOrder.DESCENDING))
        .axis_soft_min(0)
    )
    if stacked:
        panel.stacking(parts.StackingConfig().mode(common.StackingMode.NORMAL)).fill_opacity(60).line_width(0)
    if all("{{rank}}" in legend for legend in lines):
        panel.data_links([link("This rank's page", "${pages:raw}/ranks/${__field.labels.rank}")])
    for word in words:
        panel.override_by_name(word, [model.DynamicConfigValue("color", _fixed(colour_of(word)).build())])
    return panel.no_value(empty) if empty else panel


def time_line(title: str, text: str, legend: str, expression: str, words: Sequence[str], rows: int) -> Panel:
    """`rows` is the most that the query returns. All are on one page, since the one that matters may be the last."""
    return (
        _panel(statetimeline.Panel(), title, text, "none", [_query(expression, legend).range()])
        .height(14)
        .per_page(rows)
        .mappings(_words(words))
        .color_scheme(_fixed("gray"))  # under the default, thresholds, Grafana would merge the states into one
        .merge_values(True)
        .legend(parts.VizLegendOptions().show_legend(True))
    )


def heat_map(title: str, text: str, unit: str, expression: str) -> Panel:
    query = _query(expression, "{{le}}").range().format(PromQueryFormat.HEATMAP).exemplar(True)
    return _panel(heatmap.Panel(), title, text, "short", [query]).y_axis(heatmap.YAxisConfig().unit(unit))


@dataclass(frozen=True)
class Column:
    title: str  # empty for a query that is there for its labels
    expression: str
    unit: str = "none"
    words: Sequence[str] = ()


def listing(
    title: str,
    text: str,
    labels: Mapping[str, str],
    columns: Sequence[Column],
    links: Mapping[str, dashboard.DashboardLink] | None = None,
    empty: str = "",
) -> Panel:
    """`labels` maps those that are shown to their headings. Rows are joined on them, and sorted by the first value."""
    queries = [_query(column.expression).instant().format(PromQueryFormat.TABLE) for column in columns]
    fields = [f"Value #{letter}" for letter in ascii_uppercase[: len(columns)]] if len(columns) > 1 else ["Value"]
    headings = {**labels, **{field: each.title for field, each in zip(fields, columns, strict=True) if each.title}}
    organize = {
        "excludeByName": {name: True for name in ("Time", "run_id", *fields) if name not in headings},
        "indexByName": {name: at for at, name in enumerate(headings)},
        "renameByName": headings,
    }
    panel = (
        _panel(table.Panel(), title, text, "none", queries)
        .with_transformation(model.DataTransformerConfig("merge", options={}))
        .with_transformation(model.DataTransformerConfig("organize", options=organize))
        .sort_by([parts.TableSortByFieldState().display_name(columns[0].title).desc(True)])
    )
    for column in (each for each in columns if each.title):
        properties: dict[str, object] = {"unit": column.unit}
        if column.words:
            properties |= {"mappings": _words(column.words), "custom.cellOptions": {"type": "color-background"}}
        panel.override_by_name(column.title, [model.DynamicConfigValue(*pair) for pair in properties.items()])
    for heading, target in (links or {}).items():
        panel.override_by_name(heading, [model.DynamicConfigValue("links", [target.build()])])
    return panel.no_value(empty) if empty else panel
