"""Torch's telemetry hooks, filled in real jobs, as metrics, spans and the /compile page."""

import os
import signal

import pytest

from distobs.agent.rank.file import RankFile
from distobs.protocol import layout, records
from support.jobs import Job, need, torchrun
from support.servers.browser import assert_fits_a_phone, chromium, visit

MARKUP = "<script>alert(1)</script>"
SCRIPT = f"""
    rank = toy.join()
    assert "torch._dynamo" not in sys.modules

    def breaks(x):
        x = x.sin()
        print(end="")  # breaks here
        if x.sum() > 0:  # and here
            x = x + 1
        return x.cos()

    def guarded(x):
        x = x.sin().cos() + 1
        try:
            print(end="")
        finally:
            x = x * 2
        return x

    def loops(x):
        for _ in range(2):
            print(end="")  # in a loop
        return x + 1

    def tagged(x, tag):
        return x + len(tag)  # needs the tag

    def sized(x):
        return x * 2

    def refused(x):
        return x * 3

    def stuck(x):
        return x * 4

    def refuse(graph, inputs):
        raise ValueError({MARKUP!r})

    def hang(graph, inputs):
        reached("hanging")
        gate("never")

    torch.compile(breaks, backend="aot_eager")(torch.ones(4, requires_grad=True)).sum().backward()
    torch.compile(guarded, backend="eager")(torch.ones(4))
    torch.compile(loops, backend="eager")(torch.ones(4))
    for size in (4 + rank, 8 + rank):
        torch.compile(sized, backend="eager")(torch.ones(size))
    torch._dynamo.config.recompile_limit = 3
    for tag in "abcde" if rank == 1 else "a":
        torch.compile(tagged, backend="eager")(torch.ones(2), tag)
    try:
        torch.compile(refused, backend=refuse)(torch.ones(2))
    except torch._dynamo.exc.BackendCompilerFailed:
        pass
    reached("compiled")
    if rank == 1:
        gate("hang")
        torch.compile(stuck, backend=hang)(torch.ones(2))
    gate()
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("compile"), SCRIPT, torchrun(3), DISTOBS_LINGER="600")
    try:
        job.said = job.reached("compiled", 3)
        job.until(lambda: page(job)["responded"] == 3)
        yield job
        assert not job.warnings()
    finally:
        job.close()


def page(job, path="/compile"):
    reply = job.get(path + "?format=json")
    assert reply.status_code == 200, reply.text
    return reply.json()


def function(job, name):
    (found,) = [each for each in page(job)["functions"] if each["name"] == name]
    return found


def spans(job, pid):
    """Name, attributes, beginning, end and whether it failed, from the rank's ring."""
    (folder,) = job.agents().values()
    file = RankFile(max(folder.glob(f"{pid}-*{layout.RANK_SUFFIX}")))
    described = file.records(records.SPAN)
    return [
        (described[e.ref]["name"], described[e.ref].get("attributes", {}), e.time, e.time + e.value, bool(e.batch))
        for e in file.events()
        if e.kind == layout.SPAN_EVENT
    ]


def test_graph_breaks_have_their_lines_and_the_pieces_are_one_function(job):
    (group,) = function(job, "breaks")["groups"]
    assert (group["ranks"], group["compilations"], group["recompiles"]) == ([0, 1, 2], 3, 0)
    assert [each["where"]["text"] for each in group["graph_breaks"]] == [
        'print(end="")  # breaks here',
        "if x.sum() > 0:  # and here",
    ]
    assert "print" in group["graph_breaks"][0]["explanation"]
    assert "backward" in [each["kind"] for each in group["history"]]
    assert group["lost_seconds"]["max"] == 0
    (in_try,), (in_loop,) = (function(job, name)["groups"][0]["graph_breaks"] for name in ("guarded", "loops"))
    assert in_try["reason"] == in_loop["reason"] == group["graph_breaks"][0]["reason"]
    assert "the rest runs uncompiled" in in_try["explanation"]
    assert in_loop["where"]["text"].endswith("# in a loop")


def test_the_rank_that_recompiles_differs_and_leads_the_verdict(job):
    tagged, whole = function(job, "tagged"), page(job)
    odd, rest = tagged["groups"]
    assert (odd["ranks"], odd["recompiles"], odd["gave_up"]) == ([1], 2, True)
    assert (rest["ranks"], rest["recompiles"], rest["gave_up"]) == ([0, 2], 0, False)
    assert odd["guards"][-1]["condition"] == "tag == 'c'"
    assert odd["guards"][-1]["where"]["text"].endswith("# needs the tag")
    assert 0 < odd["lost_seconds"]["max"] < odd["seconds"]["max"]
    assert (whole["status"], whole["differing_ranks"]) == ("warning", [1])
    assert "reached the recompile limit on rank 1" in whole["verdict"][0]
    assert page(job, "/ranks/1/compile")["differing_ranks"] == []


def test_ranks_whose_guards_differ_only_in_sizes_agree(job):
    (group,) = function(job, "sized")["groups"]
    assert "expected 4, actual 8" in group["guards"][0]["condition"]


def test_a_failure_is_shown_as_text(job):
    (failure,) = function(job, "refused")["groups"][0]["failures"]
    assert failure["type"] == "BackendCompilerFailed"
    assert MARKUP in failure["message"]
    html = job.get("/compile").text
    assert MARKUP not in html
    assert all(text in html for text in ("&lt;script&gt;", "# breaks here", "# needs the tag", "ranks differ"))


def test_the_page_fits_a_phone(job):
    with chromium() as browser, visit(browser, f"{job.url}/compile", job.url) as tab:
        assert tab.locator("table").count() > 1
        assert_fits_a_phone(tab)


def test_metrics_count_the_same_and_the_phases_add_up(job):
    metrics = job.metrics()
    assert metrics.per_rank("recompiles_total") == [1, 3, 1]
    assert metrics.per_rank("recompile_limit_hits_total") == [0, 1, 0]
    assert metrics.per_rank("compile_failures_total", type="BackendCompilerFailed") == [1, 1, 1]
    breaks = metrics.by("reason", "compile_graph_breaks_total", rank=0)
    assert (breaks["Data-dependent branching"], sum(breaks.values())) == (1, 4)
    assert metrics.value("compile_insights_total", rank=0, category="dynamic_shapes_analysis")
    begun = metrics.value("torch_signposts_total", rank=0, event="_convert_frame_assert._compile")
    assert begun == metrics.value("compiles_total", rank=0)
    phases = metrics.by("phase", "compile_phase_seconds_total", rank=1)
    assert {phase for phase in phases if phases[phase]} == {"dynamo", "guards", "backend", "aot_autograd", "backward"}
    assert phases["inductor"] == 0
    assert sum(phases.values()) == pytest.approx(metrics.value("compile_seconds_total", rank=1))
    assert sum(phases.values()) == pytest.approx(page(job, "/ranks/1/compile")["seconds"]["max"])


def test_phase_spans_lie_inside_their_compilation(job):
    found = spans(job, job.said[1]["pid"])
    wholes = [span for span in found if span[0] == "compile"]
    phases = [span for span in found if span[0].startswith("compile.") and span[3] > span[2]]
    assert {"compile.backend_compile", "compile.build_guards", "compile.compile_attempt"} <= {s[0] for s in phases}
    for _, _, began, ended, _ in phases:
        assert sum(whole[2] < began and ended < whole[3] for whole in wholes) == 1
        assert not any(began < other[2] < ended < other[3] for other in phases)
    assert [whole[1]["code.function.name"] for whole in wholes if whole[4]] == ["refused", "loops"]
    assert "tag == 'a'" in [whole[1].get("distobs.compile.reason") for whole in wholes]
    assert all(whole[1]["code.file.path"].endswith("train.py") for whole in wholes)


def test_a_frozen_and_then_dead_rank_shows_what_it_was_compiling(job):
    job.open_gate("hang")
    (said,) = job.reached("hanging")
    os.kill(said["pid"], signal.SIGSTOP)
    assert page(job)["verdict"][0].startswith("Rank 1 has been compiling stuck (phase backend) for ")
    os.kill(said["pid"], signal.SIGKILL)
    job.until(lambda: page(job)["verdict"][0] == "Rank 1 ended while compiling stuck (phase backend).")
    assert function(job, "tagged")["differing_ranks"] == [1]


ALONE = """
    import torch._dynamo, torch._inductor.codecache, distobs, types
    hooks = torch._utils_internal
    del hooks.log_trace_structured_event  # as in a release that lacks it
    codes = lambda: {name: each.__code__ for name, each in vars(hooks).items() if isinstance(each, types.FunctionType) and name[0] != "_"}
    run = lambda function, **options: torch.compile(function, **{"backend": "eager", **options})(torch.ones(2))
    before = codes()
    distobs.start()
    reached("started")
    gate("compile")

    def early(x):
        return x + 1
    def unseen(x):
        return x + 2
    def cached(x):
        return x.view(2, 1)
    def bypassing(x):
        return x.view(1, 2)

    run(early)
    distobs.stop()
    assert codes() == before
    run(unseen)
    distobs.start()

    for _ in range(2):
        torch._dynamo.reset()
        run(cached, backend="inductor")
    run(bypassing, backend="inductor", options={"post_grad_custom_post_pass": lambda graph: None})

    class Broken(nn.Module):
        def forward(self, x):
            raise ValueError
    torch.export.export(nn.ReLU(), (torch.ones(2),))
    try:
        torch.export.export(Broken(), (torch.ones(2),))
    except ValueError:
        pass
    torch.export.draft_export(nn.ReLU(), (torch.ones(2),))
    torch.jit.trace(nn.ReLU(), torch.ones(2))
    hooks.log_triton_builds(fail=None)  # only a GPU builds any
    hooks.log_triton_builds(fail="ptxas failed")
    for number in range(100):
        hooks.signpost_event("flood", f"event{number}", {})
    counters = torch._dynamo.utils.counters
    reached("compiled", **counters["inductor"], **counters["aot_autograd"])
    gate("break")

    sys.modules["distobs.probe.sources.compile.compilations"].nest = None
    assert run(lambda x: x + 3).tolist() == [4, 4]
    reached("survived")
    gate()
"""


def test_hooks_after_dynamo_across_a_stop_with_caches_export_and_an_error(launch, tmp_path):
    need("g++")
    job = launch(ALONE, watched=False, TORCHINDUCTOR_CACHE_DIR=str(tmp_path / "cache"))
    job.reached("started")
    job.until(lambda: page(job)["verdict"] == ["Nothing has been compiled with torch.compile."])
    job.open_gate("compile")
    (said,) = job.reached("compiled")
    metrics = job.metrics(lambda metrics: metrics.find("torch_signposts_total", event="other"))
    assert {each["name"] for each in page(job)["functions"]} == {"early", "cached", "bypassing"}
    for cache, prefix in (("fx_graph", "fxgraph"), ("aot_autograd", "autograd")):
        expected = {result: said[f"{prefix}_cache_{result}"] for result in ("hit", "miss", "bypass")}
        assert metrics.by("result", "compile_cache_total", cache=cache) == expected
    assert function(job, "cached")["groups"][0]["cache_ranks"] == {"hit": [0], "miss": [0], "bypass": []}
    assert "post grad custom pass" in " ".join(function(job, "bypassing")["groups"][0]["bypasses"])
    assert metrics.value("compile_phase_seconds_total", phase="inductor") > 0
    assert metrics.by("outcome", "torch_exports_total", api="export") == {"ok": 2, "failed": 1}  # one is the draft's
    assert metrics.by("outcome", "torch_exports_total", api="draft_export") == {"ok": 1}
    assert metrics.by("api", "torchscript_calls_total") == {"trace": 1}
    assert metrics.by("outcome", "compile_triton_builds_total") == {"ok": 1, "failed": 1}
    assert len(metrics.find("torch_signposts_total")) == 49
    assert sorted(span[4] for span in spans(job, said["pid"]) if span[0] == "torch.export") == [False, False, True]
    assert not job.warnings()

    job.open_gate("break")
    job.reached("survived")
    (warning,) = job.warnings()
    assert "the compile source is off after TypeError" in warning
    job.until(lambda: page(job)["absent"])
    (rank,) = job.get("/api/v1/ranks").json()["ranks"]
    assert "off after TypeError" in rank["sources_off"]["compile"] == page(job)["absent_reason"]
    assert "off after TypeError" in job.get("/ranks/0/").text
    job.finish()


def test_a_function_that_reaches_torchs_default_recompile_limit_is_a_storm(launch):
    job = launch("""
        import distobs
        @torch.compile(backend="eager", dynamic=False)
        def double(x):
            return 2 * x
        for size in range(1, 12):
            double(torch.ones(size))
            distobs.step()
        gate()
    """)
    assert any("recompile limit" in line for line in job.finding("recompile_storm")["evidence"])
