"""What all dashboards share: variables, annotations, links and the grid."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import count

from grafana_foundation_sdk.builders import dashboard
from grafana_foundation_sdk.models import dashboard as model

from generator.panels import SOURCE, Panel, colour_of, link
from generator.promql import RUN, Selection, of_run, of_runs, pages_url, standing

TAG = "distobs"
GRID_WIDTH = 24
# With agents and a lone aggregator scraped as two jobs, each has one of these.
_REPORTING = '{__name__=~"distobs_world_size|distobs_aggregator_connected"}'
RANK_PAGE = link("This rank's page", "${pages:raw}/ranks/${__value.raw}")
ROWS_RUN = (  # the query of a link from a table's row to its run
    "${__url_time_range}&${datasource:queryparam}&var-run=${__value.raw:percentencode}"
    "&var-namespace=${__data.fields.Namespace}&${address:queryparam}"
)
Sections = Mapping[str, Sequence[Sequence[Panel]]]  # heading: lines of panels, which share a line's width equally


def _variable(name: str, title: str, text: str, series: str, label: str, many: bool) -> dashboard.QueryVariable:
    variable = (
        dashboard.QueryVariable(name)
        .label(title)
        .description(text)
        .datasource(SOURCE)
        .query(f"label_values({series}, {label})")
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(model.VariableSort.NUMERICAL_ASC if label == "rank" else model.VariableSort.ALPHABETICAL_ASC)
    )
    if many:
        everything = ".*" if label == "namespace" else ".+"  # outside Kubernetes, series have no namespace
        variable.multi(True).include_all(True).all_value(everything).current(
            model.VariableOption(True, "All", "$__all")
        )
    return variable


def _address() -> dashboard.TextBoxVariable:
    """A text box, because a query's variable drops a typed value at the next refresh."""
    text = (
        "Where the links to a job's pages lead, such as http://localhost:8080 for a tunnel. "
        "In it, ${run} stands for the run's id. Empty: the address that the job announces."
    )
    return dashboard.TextBoxVariable("address").label("Pages at").description(text).default_value("")


def _pages() -> dashboard.QueryVariable:
    return (
        dashboard.QueryVariable("pages")
        .datasource(SOURCE)
        .query(f"query_result({pages_url(of_run)})")
        .regex('/[{,]url="([^"]+)"/')
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .hide(model.VariableHide.HIDE_VARIABLE)
    )


def _variables(of: Selection) -> list[dashboard.QueryVariable | dashboard.TextBoxVariable]:
    runs = 'distobs_world_size{job=~"$job"}'
    job = _variable("job", "Scrape job", "Prometheus's job label.", _REPORTING, "job", many=True)
    if of is of_runs:
        chosen = 'distobs_world_size{job=~"$job", namespace=~"$namespaces"}'
        return [
            job,
            _variable("namespaces", "Namespaces", "Those of Kubernetes.", runs, "namespace", many=True),
            _variable("runs", "Runs", "The runs to list.", chosen, "run_id", many=True),
            _address(),
        ]
    # After the run, so that a link which names only a run still finds it. Without a value it matches no namespace.
    namesakes = 'distobs_world_size{job=~"$job", run_id="$run"}'
    return [
        job,
        _variable("run", "Run", "The run to show.", runs, "run_id", many=False),
        _variable("namespace", "Namespace", "Tells runs of one name apart.", namesakes, "namespace", many=False),
        _variable("rank", "Ranks", "For panels that show ranks.", of("rank_up").selector, "rank", many=True),
        _address(),
        _pages(),
    ]


def _annotation(of: Selection, severity: str) -> dashboard.AnnotationQuery:
    """One region for a finding, however many ranks it names. The rank is given where there is only one."""
    finding = standing(of, f'severity="{severity}"')
    labels = f"{RUN}, kind, cause, severity"
    several = f"count by ({labels}) ({finding}) > 1"
    annotation = (
        dashboard.AnnotationQuery()
        .name(f"{severity.capitalize()} findings")
        .datasource(SOURCE)
        .icon_color(colour_of(severity))
        .expr(f'label_replace({several}, "rank", "(several)", "", "") or on ({labels}) {finding}')
        .title_format("{{kind}} {{cause}}")
        .text_format("{{run_id}}, rank {{rank}}")
        .tag_keys("severity,kind")
        .step("15s")
    )
    annotation.build().placement = None
    return annotation


def board(
    name: str, title: str, text: str, sections: Sections, pages: Mapping[str, str], of: Selection = of_run
) -> model.Dashboard:
    """`pages` maps the titles of links to paths on the job's server."""
    others = link("distobs", "").type(model.DashboardLinkType.DASHBOARDS).tags([TAG]).target_blank(False)
    built = (
        dashboard.Dashboard(f"distobs / {title}")
        .uid(f"distobs-{name}")
        .description(text)
        .tags([TAG])
        .readonly()
        .time("now-1h", "now")
        .refresh("30s")
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .variables(
            [dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus"), *_variables(of)]
        )
        .annotations([_annotation(of, severity) for severity in ("critical", "warning")])
        .link(others.include_vars(True).keep_time(True))
    )
    for label, path in pages.items():
        built.link(link(label, "${pages:raw}" + path).icon("external link"))
    ids = count(1)
    for heading, lines in sections.items():
        built.with_row(dashboard.Row(heading).id(next(ids)))
        for line in lines:
            for panel in line:
                built.with_panel(panel.id(next(ids)).span(GRID_WIDTH // len(line)))
    return built.build()
