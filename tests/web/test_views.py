"""/collectives, /stacks and /flame: in Chromium on real jobs, on recorded faults, and on simulated ranks for scale."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from yarl import URL

from distobs.aggregator.incidents import bundle
from distobs.diagnosis import diagnose
from distobs.diagnosis.rules.stopped import collective_mismatch
from distobs.model.snapshot import Frame, Stacks, Thread
from distobs.protocol.wire import Profile
from distobs.web import rendering
from distobs.web.pages import collectives, flame, stacks
from distobs.web.pages.page import PageResult
from support.histories import Instruction, Program, programs, snapshot
from support.jobs import PATIENCE_SECONDS, PYTHON, Job, need, torchrun
from support.servers.browser import assert_fits_a_phone

MARKUP = "<img src=x onerror=alert(1)>"
FUNCTION, FILE = "<svg onload=alert(2)>", '/src/"><iframe srcdoc=x>.py'
# One job, healthy at first. Then rank 1 is slow, and at last it calls a collective of its own.
SCRIPT = f"""
    import threading
    rank = toy.join()
    pair = dist.new_group([0, 2])
    threading.Thread(target=threading.Event().wait, name={MARKUP!r}, daemon=True).start()
    model, optimizer = toy.ddp()

    def through(function, *arguments):
        return function(*arguments)

    through.__code__ = through.__code__.replace(co_name={FUNCTION!r}, co_filename={FILE!r})
    if sys.version_info >= (3, 11):
        through.__code__ = through.__code__.replace(co_qualname={FUNCTION!r})

    def augment():
        time.sleep(0.25)  # the slow line

    def train():
        for step, batch in enumerate(toy.batches(20000)):
            if rank == 1 and os.path.exists("slow.gate"):
                augment()
            toy.train_step(model, optimizer, batch)
            if rank != 1:
                dist.all_reduce(torch.ones(6), group=pair)
            if rank == 0 and step < 2:
                dist.send(torch.ones(3), 2)
            if rank == 2 and step < 2:
                dist.recv(torch.ones(3), 0)
            if step == 4:
                reached("training")
            stray = torch.tensor([float(os.path.exists("stray.gate"))])
            dist.all_reduce(stray)
            if stray and rank == 1:
                dist.barrier()  # the odd line

    through(train)
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("views"), SCRIPT, torchrun(3))
    try:
        job.said = job.reached("training", 3)
        job.verdict()
        yield job
    finally:
        job.close()


@pytest.fixture
def tab(browser, job):
    """It reaches the job under a path prefix, where a link that is not relative would go astray."""
    tab, trouble = browser.new_page(base_url=f"{job.url}/prefix/"), []

    def forward(route):
        if not route.request.url.startswith(f"{job.url}/prefix/"):
            trouble.append(route.request.url)
            return route.abort()
        if route.request.url.endswith("/status/last"):  # the server holds this one until the job ends
            return route.continue_(url=route.request.url.replace("/prefix/", "/"))
        reply = job.get(route.request.url.removeprefix(f"{job.url}/prefix"))
        return route.fulfill(status=reply.status_code, headers=dict(reply.headers), body=reply.content)

    tab.set_default_timeout(1000 * PATIENCE_SECONDS)
    tab.route("**/*", forward)
    tab.on("console", lambda message: trouble.append(message.text))
    tab.on("dialog", lambda dialog: trouble.append(dialog.message))
    yield tab
    tab.close()
    assert not trouble


def visit(tab, path):
    """Returns the sentence that the page leads with."""
    tab.goto(path)
    assert tab.locator("main").locator("img, iframe, script, [onload]").count() == 0
    return tab.inner_text(".view-lead h2")


def document(job, path):
    reply = job.get(path, params={"format": "json"})
    assert reply.status_code == 200, reply.text
    return reply.json()


def marked(table):
    """Each column's ranks, and its cell in the highlighted row."""
    row = table["rows"].index(table["mark"])
    return [(column["ranks"], column["cells"][row]) for column in table["columns"]]


def test_a_healthy_job_shows_its_groups_and_pairs_and_no_divergence(job, tab):
    job.until(lambda: visit(tab, "collectives") == "No divergence in the recent operations of 2 groups and 1 pair.")
    assert tab.locator(".lane-marked").count() == 0
    tab.focus("summary:has-text('Rank 0 → rank 2')")
    tab.keyboard.press("Enter")
    assert all(text in tab.inner_text("main") for text in ("send to rank 2", "recv from rank 0", "float32[3]"))
    for _ in range(10):
        shown = document(job, "/collectives")
        assert shown["divergence"] is None
        assert [table["members"] for table in shown["tables"]] == [[0, 1, 2], [0, 2], [0, 2]]
    job.until(lambda: [c["ranks"] for c in document(job, "/collectives")["tables"][0]["columns"]] == [[0, 1, 2]])
    assert [table["members"] for table in document(job, "/ranks/1/collectives")["tables"]] == [[0, 1, 2]]
    world = document(job, "/collectives?ranks=0-1")["tables"][0]
    assert sorted(rank for column in world["columns"] for rank in column["ranks"]) == [0, 1]


def test_one_profile_is_taken_at_a_time(job):
    with ThreadPoolExecutor() as pool:
        replies = pool.map(job.get, ["/flame?duration=2&focus=none&format=json"] * 2)
    taken, refused = sorted(replies, key=lambda reply: reply.status_code)
    assert (taken.status_code, refused.status_code) == (200, 429)
    (graph,) = taken.json()["graphs"]
    assert (graph["ranks"], taken.json()["differs"], taken.json()["fallback"]) == ([0, 1, 2], False, [])


@pytest.mark.parametrize("query", ["duration=31", "duration=0", "focus=3", "focus=x", "full=maybe", "ranks=9"])
def test_a_bad_argument_of_a_profile_is_named(job, query):
    reply = job.get(f"/flame?{query}")
    assert (reply.status_code, f"bad argument '{query.partition('=')[0]}'" in reply.text) == (400, True)


@pytest.mark.parametrize("prefix", ["", "/ranks/0"])
def test_a_profile_is_not_taken_for_another_site(job, prefix):
    headers = {"Sec-Fetch-Site": "cross-site"}
    assert [job.get(f"{prefix}/{page}", headers=headers).status_code for page in ("flame", "stacks")] == [403, 200]


def test_the_flame_graph_names_the_slow_line_of_the_straggler(job, tab):
    job.open_gate("slow")
    job.until(lambda: job.finding("straggler")["ranks"] == [1])
    # On a busy machine, a profile may have too few samples to name any line.
    lead = job.until(lambda: "spends more time" in (text := visit(tab, "flame?duration=2")) and text)
    assert lead.startswith("Rank 1 spends more time at train.py:")
    assert " in augment: " in lead
    assert "# the slow line" in tab.inner_text(".flame-lines tr >> nth=1")
    focus, rest = tab.locator(".flame").all()
    assert "augment" in focus.locator(".flame-excess.flame-user").last.inner_text()
    assert "augment" not in rest.inner_text()
    assert FUNCTION in rest.inner_text()
    tab.fill("[name=focus]", "2")
    tab.fill("[name=duration]", "1")
    with tab.expect_navigation():
        tab.keyboard.press("Enter")
    assert "The rest: Ranks 0-1" in tab.inner_text("main")
    assert document(job, "/collectives")["divergence"] is None


def test_collectives_mark_the_divergence_that_the_diagnosis_found(job, tab):
    job.open_gate("stray")
    finding = job.finding("collective_mismatch")

    def columns():
        return [(ranks, cell["state"]) for ranks, cell in marked(document(job, "/collectives")["tables"][0])]

    # A wait in DDP shows only once it has lasted, so ranks 0 and 2 may have a column each for a moment.
    job.until(lambda: columns() == [([1], "waiting"), ([0, 2], "waiting")], "all ranks to wait")
    assert visit(tab, "collectives") == finding["summary"]
    odd, usual = tab.locator(".lane-marked td").all_inner_texts()
    assert all(text in odd for text in ("barrier", "# the odd line", "waiting", FUNCTION))
    assert all(text in usual for text in ("all_reduce (DDP)", "loss.backward()", "waiting"))
    assert_fits_a_phone(tab)
    tab.click(".lane thead a >> nth=0")
    assert tab.url.endswith("/prefix/ranks/1/")


def test_the_stack_tree_forks_at_the_odd_line_and_folds_the_framework(job, tab):
    assert visit(tab, "stacks").startswith("Rank 1 is at train.py:")
    assert tab.locator("#training .branch-ranks a").all_inner_texts() == ["Ranks 0-2", "Rank 1", "Ranks 0,2"]
    odd = tab.locator("#training .branch .branch").first
    assert "# the odd line" in odd.inner_text()
    assert "distributed_c10d.py" not in odd.inner_text()
    odd.locator("summary").press("Enter")
    assert "distributed_c10d.py" in odd.inner_text()
    assert all(text in tab.inner_text("main") for text in (MARKUP, FUNCTION, os.path.basename(FILE)))
    assert visit(tab, "ranks/2/stacks").startswith("Rank 2 is at toy.py:")


def test_a_frozen_rank_is_still_lined_up_and_sampled(job):
    os.kill(job.said[1]["pid"], signal.SIGSTOP)
    job.until(lambda: document(job, "/collectives")["tables"][0]["columns"][0]["condition"] == "stopped")
    assert marked(document(job, "/collectives")["tables"][0])[0][1]["op"] == "barrier"
    profile = document(job, "/ranks/1/flame?duration=1")
    assert [graph["ranks"] for graph in profile["graphs"]] == [[1], [0, 2]]
    assert (profile["lines"][0]["frame"]["text"], profile["lines"][0]["share"]) == ("dist.barrier()  # the odd line", 1)
    profile = document(job, "/ranks/1/flame?duration=1&focus=0")
    assert [graph["ranks"] for graph in profile["graphs"]] == [[0], [1, 2]]


def test_a_dead_rank_keeps_its_operations_and_gives_no_profile(job, tab):
    # The launcher would end the others. A stopped one notices nothing.
    launcher = int(Path(f"/proc/{job.said[1]['pid']}/stat").read_text().rpartition(")")[2].split()[1])
    for pid in (launcher, job.said[0]["pid"], job.said[2]["pid"]):
        os.kill(pid, signal.SIGSTOP)
    os.kill(job.said[1]["pid"], signal.SIGKILL)
    job.until(lambda: not job.get("/api/v1/ranks").json()["ranks"][1]["up"])
    visit(tab, "collectives")
    assert "ended in it" in tab.locator("td", has_text="barrier").inner_text()
    assert visit(tab, "flame?duration=1&focus=1").startswith("Rank 1 could not be sampled. Ranks 0,2 spend 100%")


def test_without_ptrace_the_profile_comes_from_the_ranks_own_handler(launch):
    without_capability = [need("setpriv"), "--bounding-set", "-sys_ptrace"] if os.geteuid() == 0 else []
    source = "import ctypes, distobs; distobs.start(); ctypes.CDLL(None).prctl(4, 0); reached('ready'); gate()"
    job = launch(source, PYTHON, prefix=without_capability)
    job.reached("ready")
    profile = job.until(lambda: (taken := document(job, "/flame?duration=1"))["graphs"] and taken)
    assert (profile["fallback"], profile["lines"][0]["frame"]["function"]) == ([0], "gate")


@pytest.mark.parametrize("begin", ["train()", "thread = threading.Thread(target=train); thread.start(); thread.join()"])
def test_the_thread_that_trains_is_found_under_any_name(launch, begin):
    source = f"""
        import threading
        toy.join()
        model, optimizer = toy.ddp()

        def train():
            threading.current_thread().name = "trainer"
            for batch in toy.batches(2):
                toy.train_step(model, optimizer, batch)
            reached("trained")
            gate()

        {begin}
    """
    job = launch(source, torchrun(1))
    job.reached("trained")
    profile = job.until(lambda: (taken := document(job, "/flame?duration=1"))["graphs"] and taken)
    assert (profile["fallback"], profile["lines"][0]["frame"]["function"]) == ([], "gate")
    groups = job.until(lambda: document(job, "/stacks")["groups"])
    assert [thread["name"] for thread in groups[0]["threads"] if thread["role"] == "training"] == ["trainer"]


def compared(result):
    return msgspec.to_builtins(collectives.compare(result, list(range(result.world_size))))


def html(template, data, ranks, **shown):
    result = PageResult(template, data, list(range(ranks)))
    values = {"result": result, "data": data, "url": URL("/"), "page": template.removesuffix(".html")}
    values["mismatch"] = collective_mismatch.KIND
    return rendering.own_templates().get_template(template).render(values | shown)


def test_every_recorded_fault_is_shown_as_the_diagnosis_has_it():
    for path in Path(__file__).parents[1].glob("bundles/*.zip"):
        saved = bundle.read(path).snapshot
        data = collectives.compare(saved, list(range(saved.world_size)))
        finding, page = diagnose(saved).findings[0], html("collectives.html", data, saved.world_size)
        # With unused parameters torch itself raises, before any operation differs.
        if finding.kind == "collective_mismatch" and finding.cause != "unused_parameters":
            table = msgspec.to_builtins(data["tables"][0])
            assert (data["summary"], "lane-marked" in page) == (finding.summary, True), path.stem
            cells = [
                cell for table in msgspec.to_builtins(data["tables"]) if table["mark"] for _, cell in marked(table)
            ]
            lines = {frame["line"] for cell in cells for frame in cell["frames"]}
            assert finding.cause == "group_creation" or lines & {place.line for place in finding.where}, path.stem
            assert table["diverges"] == ("First divergence" in page)
        elif finding.kind != "non_finite":
            assert data["divergence"] is None, path.stem


@settings(max_examples=30)
@given(programs(), st.integers(0, 60), st.sampled_from([0.005, 300.0]))
def test_simulated_ranks_that_only_lag_are_never_marked(program, rounds, pace):
    shown = compared(snapshot(program, rounds, idle=pace / 2, pace=pace))
    assert shown["summary"].startswith("No divergence")
    assert not any(table["mark"] for table in shown["tables"])


def all_reduces(ranks, nccl, groups):
    code = {
        rank: [
            Instruction("all_reduce", name, 10 + at, step) for step in range(8) for at, name in enumerate(groups(rank))
        ]
        for rank in range(ranks)
    }
    members = {}
    for rank in code:
        for name in groups(rank):
            members.setdefault(name, []).append(rank)
    return Program(members, code, nccl, dict.fromkeys(code, 3))


def test_on_simulated_devices_issued_is_not_completed():
    program = all_reduces(3, True, lambda rank: ["0"])
    program.device_stops[1] = 3
    (table,) = compared(snapshot(program))["tables"]
    odd, rest = ([cell["state"] for cell in column["cells"]] for column in table["columns"])
    assert (table["mark"], table["diverges"], table["columns"][0]["ranks"]) == (4, False, [1])
    assert odd == ["completed"] * 3 + ["incomplete"] * 4
    assert rest == ["completed"] * 3 + ["waiting"] + ["incomplete"] * 3


def test_the_pages_stay_small_at_4096_simulated_ranks():
    ranks, odd = 4096, 2500
    # The simulator is quadratic in a group's size, so one rank's history is copied to the others.
    small = all_reduces(3, False, lambda rank: ["0"])
    small.code[1].insert(5, Instruction("broadcast", "0", 500, 5))
    result = snapshot(small)
    states, details, result.world_size = dict(result.ranks), dict(result.details), ranks
    for rank in range(ranks):
        state = states[int(rank == odd)]
        groups = {"0": msgspec.structs.replace(state.groups["0"], members=[(0, ranks, 1)])}
        channels = dict(state.channels)
        groups[f"tp{rank // 8}"] = msgspec.structs.replace(groups["0"], members=[(rank // 8 * 8, rank // 8 * 8 + 8, 1)])
        channels[f"tp{rank // 8}"] = msgspec.structs.replace(channels["0"], group=f"tp{rank // 8}")
        result.ranks[rank] = msgspec.structs.replace(state, rank=rank, groups=groups, channels=channels)
        result.details[rank] = details[int(rank == odd)]
    data = collectives.compare(result, list(range(ranks)))
    assert [column.ranks[:2] for column in data["tables"][0].columns] == [[odd], [0, 1]]
    assert data["more_groups"] == 513 - collectives.MAX_GROUPS

    def stack(rank):
        return tuple(Frame("/src/train.py", 2 * depth + (rank >> depth // 5 & 1), "f", "x" * 80) for depth in range(60))

    threads = [([rank], Stacks([Thread("Main", stack(rank), "training"), Thread(f"t{rank}", stack(0)[:5])])) for rank in range(ranks)]  # fmt: skip
    tree = html("stacks.html", {}, ranks, **stacks.trees(threads, [data["finding"]]))
    assert f'ranks/{odd}/">Rank {odd}</a> <span class="badge critical">culprit' in tree
    sampled = flame.choose(list(range(ranks)), odd, set(range(ranks)))
    assert (len(sampled), odd in sampled, sampled[-1] > 3500) == (flame.MAX_RANKS, True, True)
    profiles = {rank: profile(*((stack(rank + n), 1) for n in range(50))) for rank in sampled}
    graphs = html("flame.html", flame.compare(profiles, odd) | {"focus": odd}, ranks)
    sizes = [len(page.encode()) for page in (html("collectives.html", data, ranks), tree, graphs)]
    assert max(sizes) < 500_000, sizes


def profile(*samples):
    frames = list(dict.fromkeys(frame for stack, _ in samples for frame in stack))
    places = {frame: place for place, frame in enumerate(frames)}
    return Profile(frames, [([places[frame] for frame in stack], count) for stack, count in samples], "py-spy")


def test_a_difference_is_named_only_if_chance_does_not_explain_it():
    main, load, work = (Frame("/src/train.py", line, name) for line, name in enumerate(("main", "load", "work"), 1))

    def summary(scale):
        counts = {0: (6, 4), 1: (3, 7)}
        profiles = {r: profile(((load, main), a * scale), ((work, main), b * scale)) for r, (a, b) in counts.items()}
        return flame.compare(profiles, 0)["summary"]

    assert summary(1).startswith("No line takes clearly more time on rank 0 than on rank 1.")
    assert summary(20) == "Rank 0 spends more time at train.py:2 in load: 60% of its time, against 30% on rank 1."


def test_the_same_code_in_another_folder_is_no_difference():
    frames = {rank: (Frame(f"/node{rank}/train.py", 7, "main", "work()"),) for rank in range(2)}
    assert not flame.compare({rank: profile((stack, 100)) for rank, stack in frames.items()}, 0)["differs"]
    groups = [([rank], Stacks([Thread("Main", stack, "training")])) for rank, stack in frames.items()]
    assert stacks.trees(groups, [])["tree"].children == []
    result = snapshot(all_reduces(2, False, lambda rank: ["0"]))
    for rank, detail in result.details.items():
        detail.calls = {key: msgspec.structs.replace(call, frames=frames[rank]) for key, call in detail.calls.items()}
    assert [column["ranks"] for column in compared(result)["tables"][0]["columns"]] == [[0, 1]]


def test_a_deadlock_shows_its_pairs_before_the_group_in_which_others_wait():
    saved = bundle.read(Path(__file__).parents[1] / "bundles" / "send_before_recv.zip").snapshot
    tables = compared(saved)["tables"]
    assert [table["kind"] for table in tables] == ["pair", "pair", "collective"]
    assert [[cell["state"] for _, cell in marked(table)] for table in tables[:2]] == [["waiting", "not_issued"]] * 2
