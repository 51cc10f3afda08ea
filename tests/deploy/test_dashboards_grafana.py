"""The dashboards in Grafana's own libraries, on made-up runs. test_dashboards_live.py has every panel on a real job."""

import copy

import pytest
from deploy.test_dashboards_goodput import large, past_hour, served, starved
from deploy.test_dashboards_replaced import pod

from distobs.model.catalogue import RANK_STATES
from support.dashboards import BOARDS, PANELS
from support.grafana import grafana
from support.servers.prometheus import SERVERS

RANKS, CULPRIT = 40, 39
AWKWARD_RUN = "lr=0.1 (a+b) & more"
ANNOUNCED, TYPED = "http://a:26000", "http://localhost:8080"
RUN_BOARDS = [name for name in BOARDS if "fleet" not in name]


def wide(now):
    series = pod("a", 0, 3600, "running")(now)
    for rank in range(RANKS):
        series["job_rank_state", f',rank="{rank}"'] = RANK_STATES.index("named" if rank == CULPRIT else "waiting")
    return series


def idle(now):
    return served(1) | {("job_status", ',status="healthy"'): 1}


TARGETS = [
    ("train", "vision", lambda now: wide(now) | large(now)),
    ("train", "speech", starved),
    (AWKWARD_RUN, "vision", pod("b", 0, 3600, "running")),
    ("zebra", "vision", pod("c", 0, 3600, "failed")),
    *((f"idle-{number}", "idle", idle) for number in range(40)),
]


@pytest.fixture(scope="module")
def hour(tmp_path_factory):
    folder = tmp_path_factory.mktemp("grafana")
    with past_hour(folder, TARGETS, "namespace", SERVERS[-1]) as viewer:
        query, start, end = viewer.args
        with grafana(folder, query) as tab:
            tab.step, tab.rate_interval = 60, "60s"
            yield tab, start, end


@pytest.fixture
def tab(hour):
    return hour[0]


@pytest.fixture
def visit(hour):
    tab, start, end = hour
    return lambda board, **variables: tab.open(board, start, end, **{"run": "train", "namespace": "vision"} | variables)


@pytest.mark.parametrize("board", RUN_BOARDS)
def test_a_typed_address_survives_refreshes_until_it_is_cleared(tab, visit, board):
    assert visit(board)["pages"]["value"] == ANNOUNCED
    tab.type_into("address", f"{TYPED}/")
    for _ in range(3):
        assert tab.refresh()["pages"]["value"] == TYPED
    assert all(link.startswith(TYPED) for link in tab.links().values())
    assert tab.type_into("address", "")["pages"]["value"] == ANNOUNCED


def test_an_address_typed_on_the_fleet_goes_along_to_the_run_and_survives_there(tab, visit):
    visit("fleet", namespaces="vision", runs="train")
    tab.type_into("address", "https://${run}.example")
    tab.refresh()
    (row,) = tab.rows("fleet/Runs")
    assert row["Pages"]["links"] == ["https://train.example"]
    tab.follow(row["Run"]["links"][0])
    for _ in range(3):
        assert tab.refresh()["pages"]["value"] == "https://train.example"


@pytest.mark.parametrize("table", ["fleet/Runs", "fleet-goodput/Runs"])
def test_each_row_links_to_its_own_run_and_namespace(tab, visit, table):
    visit(table.partition("/")[0], namespaces=["vision", "speech"], runs=["train", AWKWARD_RUN])
    rows = tab.rows(table)
    assert len(rows) >= 2 and (table != "fleet/Runs" or AWKWARD_RUN in [row["Run"]["text"] for row in rows])
    for row in rows:
        tab.follow(row["Run"]["links"][0])
        variables = tab.refresh()
        assert [variables[name]["value"] for name in ("run", "namespace")] == [
            row["Run"]["text"],
            row["Namespace"]["text"],
        ]
        assert tab.panel("job/Ranks")["figures"] == [row["Ranks"]["text"]]


@pytest.mark.parametrize(
    ("name", "culprit", "word"),
    [("job/Rank states", f"rank {CULPRIT}", "named"), ("fleet/Status over time", "zebra vision", "critical")],
)
def test_a_full_time_line_has_the_culprit_and_no_second_page(tab, visit, name, culprit, word):
    visit(name.partition("/")[0])
    lines = {field["name"]: field["cells"][-1]["text"] for field in tab.panel(name)["fields"]}
    assert 20 < len(lines) <= PANELS[name]["options"]["perPage"] and lines[culprit] == word


@pytest.mark.parametrize("board", ["goodput", "fleet-goodput"])
def test_the_goodput_panels_all_show_something_of_a_run_with_tokens_and_mfu(tab, visit, board):
    visit(board)
    assert [name for name in PANELS if name.startswith(f"{board}/") and not tab.panel(name)["fields"]] == []


def test_figures_have_their_units(tab, visit):
    visit("goodput")
    assert [tab.panel(f"goodput/{title}")["figures"] for title in ("Goodput", "Wall time")] == [["90%"], ["2 hours"]]


def test_the_checks_notice_an_address_that_a_refresh_drops(tab, visit):
    board = copy.deepcopy(BOARDS["job"])
    (address,) = (each for each in board["templating"]["list"] if each["name"] == "address")
    address.update(
        type="query", query="label_values(distobs_job_info, url)", refresh=2, datasource={"uid": "$datasource"}
    )
    visit(board)
    assert tab.type_into("address", TYPED)["pages"]["value"] == TYPED
    assert tab.refresh()["pages"]["value"] != TYPED


BREAKAGES = {
    "on page 2": ("job/Rank states", lambda panel: panel["options"].update(perPage=20)),
    "no word for": ("job/Verdict", lambda panel: panel["fieldConfig"]["defaults"]["mappings"][0]["options"].clear()),
    "no unit": ("job/Ranks", lambda panel: panel["fieldConfig"]["defaults"].update(unit="secs")),
    "two fields of one name": ("job/Rank states", lambda panel: panel["targets"][0].update(legendFormat="rank")),
    "not found": ("ranks/Most waited for", lambda panel: panel["transformations"][0].update(id="mrege")),
    "not merged|one name": ("ranks/Most waited for", lambda panel: panel["transformations"].pop(0)),
    "has the columns": (
        "ranks/Most waited for",
        lambda panel: panel["transformations"][1]["options"]["excludeByName"].clear(),
    ),
    "broken link": ("job/Ranks", lambda panel: panel["fieldConfig"]["defaults"].update(links=[{"url": "${page}/x"}])),
    "parse error": ("job/Ranks", lambda panel: panel["targets"][0].update(expr="sum(")),
}


@pytest.mark.parametrize("complaint", BREAKAGES)
def test_the_checks_notice_a_panel_that_is_broken_on_purpose(tab, visit, complaint):
    name, damage = BREAKAGES[complaint]
    visit("job")
    panel = copy.deepcopy(PANELS[name])
    tab.panel(panel)
    damage(panel)
    with pytest.raises(Exception, match=complaint):
        tab.panel(panel)
