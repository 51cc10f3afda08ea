"""The stack of a rank that has raised or ended, wherever people see one, and the ticket's command and causes."""

import asyncio
import time
import zipfile
from pathlib import Path

import pytest
from click.testing import CliRunner

from distobs.aggregator.incidents import bundle, saving
from distobs.cli.main import main
from distobs.diagnosis import diagnose
from distobs.model.frames.last_stacks import shown_stacks, with_ending
from distobs.model.frames.stacks import group_stacks
from distobs.model.snapshot import Ending, Error, Frame, Stacks, Thread
from distobs.probe.shm.call_sites import describe_error
from distobs.protocol import slots
from distobs.web.registry import PAGES
from distobs.web.views.incident_page import incident_page
from support.simulated_node import node as node

BUNDLES = Path(__file__).resolve().parents[1] / "bundles"
FRAMES = (Frame("/src/train.py", 7, "main", "step()"),)
LIVE = Stacks([Thread("MainThread", FRAMES, "training")], "py-spy")


@pytest.mark.parametrize("name", ["rank0_raises", "worker_raises", "allocation_fails", "raises_but_cannot_exit"])
def test_a_rank_that_was_exiting_has_its_exceptions_frames_in_the_ticket_and_the_terminal(name, tmp_path):
    path = BUNDLES / f"{name}.zip"
    snapshot = bundle.read(path).snapshot
    (rank,) = diagnose(snapshot).findings[0].ranks
    error = snapshot.ranks[rank].ending.error
    assert snapshot.details[rank].stacks.training_frames != error.frames
    assert shown_stacks(snapshot)[rank].training_frames == error.frames
    CliRunner().invoke(main, ["doctor", str(path), "--html", str(tmp_path / "ticket.html")])
    ticket = (tmp_path / "ticket.html").read_text()
    assert f"Traceback of its {error.type}" in ticket
    assert f"Traceback of its {error.type}" in CliRunner().invoke(main, ["stacks", str(path)]).output


def test_the_threads_that_keep_a_failed_rank_from_exiting_stay_beside_its_traceback():
    threads = shown_stacks(bundle.read(BUNDLES / "raises_but_cannot_exit.zip").snapshot)[0].threads
    assert [thread.name for thread in threads] == ["Traceback of its KeyError", "MainThread", "Thread-1 (upload)"]


def test_a_rank_that_raised_is_not_grouped_with_those_that_live_at_its_line():
    raised = with_ending(Stacks(), Ending(code=1, error=Error("KeyError", frames=FRAMES)), 1)
    assert [group.ranks for group in group_stacks({0: LIVE, 1: raised, 2: LIVE})] == [[1], [0, 2]]


def test_a_rank_that_lives_or_has_handled_its_exception_keeps_its_own_stack():
    handled = Ending(gone=False, code=0, error=Error("StopIteration", frames=FRAMES))
    assert [with_ending(LIVE, ending, 1) for ending in (None, handled)] == [LIVE, LIVE]


def test_a_rank_without_a_stack_is_named_with_the_reason():
    reasons = [with_ending(Stacks(), ending, 1).error for ending in (None, Ending(gone=False), Ending())]
    assert reasons == ["none of its threads is running Python code", "the rank is exiting", "the rank has ended"]
    snapshot = bundle.read(BUNDLES / "extra_barrier.zip").snapshot
    del snapshot.details[1]
    assert "No stack was taken of rank 1." in incident_page(diagnose(snapshot), snapshot, "")


def test_a_bundle_from_before_the_end_does_not_say_that_the_run_is_running():
    heading = CliRunner().invoke(main, ["doctor", str(BUNDLES / "extra_barrier.zip")]).output.splitlines()[0]
    assert "ranks, while it was still running, as saved at" in heading


def chained():
    try:
        try:
            {}["label"]
        except KeyError as cause:
            raise ValueError("a bad batch") from cause
    except ValueError as error:
        return error


def test_an_exiting_ranks_traceback_cause_and_masked_command_reach_the_bundle_and_stacks(node, tmp_path):
    """Its process has no Python frames, as in the seconds that torch takes to exit."""
    secret = "9f3a07c1d2e84b56aa"

    async def gathered():
        rank = node.rank(0, world_size=1)
        rank.publish(slots.ENDING, {"at": time.monotonic(), "error": describe_error(chained()), "orderly": True})
        agent = await node.agent()
        agent.node.ranks[0].process.command = ["python", "train.py", "--api-key", secret, "--note", "<b> x"]
        snapshot = await agent.job.detailed_snapshot(30)
        return await saving.gather(agent.job, snapshot, diagnose(snapshot)), await PAGES["stacks"].as_text(
            agent.job, 30
        )

    content, page = asyncio.run(gathered())
    assert "Traceback of its ValueError" in page
    path = tmp_path / "incident-001.zip"
    path.write_bytes(content)
    assert b"Traceback of its ValueError" in zipfile.ZipFile(path).read("stacks.txt")
    saved = bundle.read(path)
    assert saved.snapshot.details[0].stacks.training_frames[0].function == "chained"
    ticket = incident_page(diagnose(saved.snapshot), saved.snapshot, "", command=saved.command)
    assert "python train.py --api-key &#39;***&#39; --note &#39;&lt;b&gt; x&#39;" in ticket
    assert secret.encode() not in zipfile.ZipFile(path).read("manifest.json")
    assert f"test_last_stacks.py:{chained.__code__.co_firstlineno + 3}</b> in chained: {{}}[&#34;label&#34;]" in ticket


@pytest.mark.parametrize(
    ("environments", "command"),
    [(b'{"0": {"command": ["train.py", "--password=abc"]}}', ["train.py", "--password=***"]), (b'{"0": 7', [])],
    ids=["sound", "damaged"],
)
def test_an_older_bundle_has_its_command_among_the_environments(tmp_path, environments, command):
    old = bundle.read(BUNDLES / "extra_barrier.zip")
    path = tmp_path / "incident-001.zip"
    path.write_bytes(
        bundle.pack(old.manifest, old.snapshot, diagnose(old.snapshot), {"environment.json": environments})
    )
    assert bundle.read(path).command == command


def test_a_command_line_has_a_limit():
    assert bundle.shortened(["train.py", "x" * bundle.MAX_COMMAND_CHARACTERS, "--lr"]) == ["train.py", "..."]
