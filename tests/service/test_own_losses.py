"""A lost node, a restarted `distobs serve`, and other moments at which distobs must not lose track or do harm."""

import json
import os
import signal

import psutil

from support import ordeals
from support.jobs import PATIENT, torchrun
from support.ordeals import watched
from support.servers.hosts import Network

SHARED = {"DISTOBS_TOKEN": "shared-token"}
WITHOUT_TORCH = "import os\nfrom support.steering import gate\n"


def lose(job):
    job.host.unplug()
    job.freeze()


def end_connections(lost, others):
    """Long before gloo would. A killed process resets a connection only once, so its cable must be back by then."""
    lost.host.plug_in()
    lost.host.sh("ip neighbour flush dev eth0")  # a lookup that is about to fail would drop the reset
    for job in others:
        lost.host.http(job.url)  # whatever it answers, the way there is now known
    lost.kill()


def test_the_bundles_of_the_others_name_rank_0s_lost_node(tmp_path):
    with Network(tmp_path, count=3) as network:
        first, *others = ordeals.start(network, nodes=3)
        watched(first, ranks=3)
        lose(first)
        for job in others:
            job.logged("Node node0 with rank 0 has stopped reporting")
            assert "lost the aggregator" in job.log
        end_connections(first, others)
        assert [job.wait() for job in others] == [1, 1]
        verdict = json.loads(first.cli("doctor", "--json", tmp_path / "out").stdout)
        (finding,) = verdict["findings"]
        assert (finding["kind"], finding["severity"]) == ("node_unreachable", "critical")
        assert (finding["ranks"], finding["waiting_ranks"]) == ([0], [1, 2])
        assert "node0" in finding["summary"]


def test_under_serve_the_verdict_on_rank_0s_lost_node_stays_live(tmp_path):
    """The node is lost after step 1, when the survivor's wait is hardest to see: DDP rebuilds its buckets in C++."""
    source = """
        toy.join()
        model, optimizer = toy.ddp()
        for batch in toy.batches():
            toy.train_step(model, optimizer, batch)
            gate("lost")
    """
    with Network(tmp_path, count=3) as network:
        server = network.launch(2, source, ["distobs", "serve"], watched=False, **SHARED | PATIENT)
        first, second = ordeals.start(network, source=source, DISTOBS_AGGREGATOR=server.url, **SHARED)
        server.metrics(lambda metrics: metrics.per_rank("steps_total") == [1, 1])
        lose(first)
        second.open_gate("lost")
        finding = server.finding("node_unreachable")
        assert (finding["ranks"], "node0" in finding["summary"]) == ([0], True)
        server.until(lambda: server.finding("node_unreachable")["waiting_ranks"] == [1])
        end_connections(first, [second])
        assert second.wait() == 1
        server.until(lambda: server.finding("node_unreachable")["severity"] == "critical")
        assert server.metrics().per_rank("rank_up") == [0, 0]
        assert "Node node0" in second.log


def test_serve_blames_no_node_for_its_own_pause_and_keeps_the_run_across_a_restart(launch):
    source = "assert os.environ['TORCHELASTIC_RESTART_COUNT'] == '1' or gate('fail'); gate()"
    server = launch("", ["distobs", "serve"], watched=False, **SHARED)
    job = launch(
        source, torchrun(1, "--max-restarts", "1"), prelude=WITHOUT_TORCH, DISTOBS_AGGREGATOR=server.url, **SHARED
    )
    server.metrics(lambda metrics: metrics.per_rank("rank_up") == [1])
    job.open_gate("fail")
    (before,) = server.metrics(lambda metrics: metrics.value("restarts_total") == 1).find("restarts_total")
    job.until(lambda: job.state()["attempt"] == 1)
    server.process.send_signal(signal.SIGSTOP)
    # The agent hangs up only after a silence that is long enough for it to count as lost.
    job.metrics(lambda metrics: metrics.value("aggregator_connected") == 0, "/node/metrics")
    server.process.send_signal(signal.SIGCONT)
    server.metrics(lambda metrics: metrics.per_rank("rank_up") == [1])
    assert "stopped reporting" not in server.log
    server.kill()
    os.kill(*job.agents(), signal.SIGKILL)  # what it knew must outlive it too
    successor = launch("", ["distobs", "serve", "--port", str(server.port)], watched=False, **SHARED)
    successor.port = server.port
    assert successor.metrics(lambda metrics: metrics.per_rank("rank_up") == [1]).find("restarts_total") == [before]
    job.finish()
    assert "1 restart" in job.log


def test_distobs_run_brings_back_the_agent_of_a_frozen_job(launch):
    source = """
        import ctypes
        rank = toy.join()
        reached("joined")
        if rank == 1:  # a call through PyDLL keeps the GIL
            ctypes.PyDLL(None).system(b"touch frozen; until [ -e end.gate ]; do sleep 0.05; done")
        dist.barrier()
    """
    job = launch(source, torchrun(2), DISTOBS_STALL_AFTER="600")
    stopped = job.reached("joined", 2)[0]["pid"]
    job.until(lambda: (job.folder / "frozen").exists() and job.state()["announced"] == 2)
    (before,), (agent,) = job.metrics().find("restarts_total"), job.agents()
    os.kill(stopped, signal.SIGSTOP)
    os.kill(agent, signal.SIGKILL)
    job.logged("being started again")
    job.logged("CRITICAL  Rank 0")
    assert (job.finding("rank_stuck")["cause"], job.metrics().find("restarts_total")) == ("stopped", [before])
    os.kill(stopped, signal.SIGCONT)
    job.finish()
    assert f"run {before.labels['run_id']} finished" in job.log
    assert (len(job.warnings()), job.pids()) == (1, [])


def test_ranks_share_one_agent_when_shm_has_room_for_only_one_of_them(tmp_path):
    with Network(tmp_path, count=1) as network:
        network.hosts[0].sh("mount -o remount,size=5m /dev/shm")
        in_turn = "until [ $RANK = 0 -o -e second.gate ]; do sleep 0.05; done; exec python train.py"
        command = [*torchrun(2)[:-1], "--no-python", "sh", "-c", in_turn]
        job = network.launch(0, "gate()", command, prelude=WITHOUT_TORCH)
        job.until(job.agents)
        job.open_gate("second")
        assert job.metrics(lambda metrics: metrics.per_rank("rank_up") == [1, 1]).value("restarts_total") == 0
        (folder,) = job.agents().values()
        (spilled,) = (path.resolve() for path in job.host.path(folder).glob("*.rank") if path.is_symlink())
        job.finish()
        assert (len(job.warnings()), spilled.parent.exists()) == (1, False)


def test_after_stop_the_agent_waits_for_a_last_scrape_unless_the_script_starts_again(launch):
    source = """
        import distobs
        for turn in range(2):
            distobs.start()
            gate(f"stop{turn}")
            distobs.stop()
            gate(f"next{turn}")
    """

    def holds_log(agent):
        return any(file.path.endswith(".log") for file in psutil.Process(agent).open_files())

    job = launch(source, watched=False, DISTOBS_LINGER="600")
    for turn in range(2):
        job.metrics(lambda metrics: metrics.per_rank("rank_up") == [1])
        (agent,) = job.agents()
        job.open_gate(f"stop{turn}")
        job.until(lambda agent=agent: not holds_log(agent))
        job.open_gate(f"next{turn}")
        if not turn:
            job.until(lambda agent=agent: agent not in job.agents())
    assert job.wait() == 0
    assert job.metrics().value("job_state", state="finished") == 1
    job.until(lambda: not job.agents())
    assert not job.warnings()


def test_a_profile_imports_nothing_of_torch(launch):
    """torch's circular imports fail if two threads run them at once, and one of the two would be the script's."""
    source = """
        toy.network()(torch.ones(1, 16))
        before = set(sys.modules)
        reached("ready")
        gate()
        reached("done", new=[name for name in set(sys.modules) - before if name.startswith("torch")])
    """
    job = launch(source)
    job.reached("ready")
    job.until(lambda: job.get("/profile?duration=0.1&format=json").json().get("responded") == 1)
    job.finish()
    assert job.reached("done")[0]["new"] == []
