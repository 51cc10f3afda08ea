"""What people give `distobs doctor`: a bundle in any wrapping, or a host's bare name."""

import gzip
import io
import json
import socket
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
from click.testing import CliRunner

from distobs import config
from distobs.aggregator.incidents import archives, bundle
from distobs.cli import live_jobs
from distobs.cli.main import main
from distobs.diagnosis import diagnose
from distobs.model.snapshot import RankState, Snapshot
from support.fleet import Fleet

# Its flight recorders alone give another verdict than its snapshot.
SAMPLE = Path(__file__).parents[1] / "bundles" / "uneven_inputs.zip"
RECORDER = {"flight_recorder/rank_0.json": b'{"version": "2.10", "pg_config": {}, "pg_status": {}, "entries": []}'}


def members(top=""):
    with zipfile.ZipFile(SAMPLE) as sample:
        content = RECORDER | {name: sample.read(name) for name in sample.namelist()}
    return {top + name: data for name, data in content.items()}


def zipped(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def tarred(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def other_bundle(snapshot, created="2001-01-01T00:00:00+00:00"):
    return bundle.pack(bundle.Manifest(bundle.FORMAT, 1, created), snapshot, diagnose(snapshot), {})


def run_folder(top="run/"):
    return {f"{top}incident-002.zip": SAMPLE.read_bytes(), f"{top}incident-001.zip": other_bundle(Snapshot("old", 1))}


def doctor(folder, files, target=None):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return CliRunner().invoke(main, ["doctor", "--json", str(folder / (target or next(iter(files)).split("/")[0]))])


FORMS = {
    "unzipped": lambda: members("incident-001/"),
    "unzipped in a run's folder": lambda: members("run/incident-002/") | {"run/incident-001.zip": other_bundle(Snapshot("old", 1))},
    "gzipped": lambda: {"incident-001.zip.gz": gzip.compress(SAMPLE.read_bytes())},
    "gzipped in a folder": lambda: {f"{name}.gz": gzip.compress(data) for name, data in run_folder().items()},
    "renamed": lambda: {"attachment": SAMPLE.read_bytes()},
    "renamed in a folder": lambda: {"ticket/hang (1).zip": SAMPLE.read_bytes(), "ticket/data.zip": zipped({"a": b""})},
    "tar of the zip": lambda: {"a.tar": tarred({"hang.zip": SAMPLE.read_bytes()})},
    "tar.gz of the folder": lambda: {"a.tar.gz": gzip.compress(tarred(members("incident-001/")))},
    "tgz of its content": lambda: {"a.tgz": gzip.compress(tarred(members("./")))},
    "tgz of a run's folder": lambda: {"a.tgz": gzip.compress(tarred(run_folder("/home/me/.local/state/distobs/run/")))},
    "copy of a run's folder, the oldest written last": run_folder,
    "zip of a run's folder": lambda: {"run.zip": zipped(run_folder())},
    "zipped on macOS": lambda: {"a.zip": zipped(members("a/") | {"__MACOSX/a/._manifest.json": b"\0\5\26\7"})},
    "tarred on macOS": lambda: {"a.tar": tarred(run_folder() | {"run/._incident-002.zip": b"\0\5\26\7"})},
    "zipped on Windows": lambda: {"a.zip": zipped(members("incident-001\\"))},
    "saved by an editor": lambda: {name: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n") for name, data in members("a/").items()},
}  # fmt: skip


@pytest.fixture(scope="module")
def verdict():
    result = CliRunner().invoke(main, ["doctor", "--json", str(SAMPLE)])
    assert json.loads(result.stdout)["findings"][0]["ranks"] == [2]
    return result.stdout


@pytest.mark.parametrize("form", FORMS)
def test_a_bundle_gives_the_same_verdict_in_any_wrapping(form, verdict, tmp_path):
    result = doctor(tmp_path, FORMS[form]())
    assert (result.exit_code, result.stderr, result.stdout) == (1, "", verdict)


def test_a_member_stands_for_its_bundle(verdict, tmp_path):
    assert doctor(tmp_path, members("a/"), "a/snapshot.json").stdout == verdict


def test_the_bundles_of_nodes_are_merged_from_an_archive_too(tmp_path):
    nodes = {
        f"run/incident-001-node{rank}.zip": other_bundle(
            Snapshot("run", 2, partial=True, ranks={rank: RankState(rank)})
        )
        for rank in range(2)
    }
    from_folder = doctor(tmp_path, nodes)
    assert doctor(tmp_path, {"a.tgz": gzip.compress(tarred(nodes))}).stdout == from_folder.stdout
    assert not json.loads(from_folder.stdout).get("unseen_ranks")
    shown = CliRunner().invoke(main, ["doctor", str(tmp_path / "a.tgz")]).stdout
    assert f"{tmp_path}/a.tgz/run/incident-001-node1.zip and 1 other bundle" in shown


def without(name, files):
    return {each: data for each, data in files.items() if not each.endswith(name)}


def nested(layers):
    content = SAMPLE.read_bytes()
    for _ in range(layers):
        content = tarred({"a.tar": content})
    return content


BAD_FORMS = [
    (lambda: without("snapshot.json", members("a/")), "only a part of one: it has no snapshot.json"),
    (lambda: without("manifest.json", members("a/")), "only a part of one: it has no manifest.json"),
    (lambda: {"a.tar": tarred(without("snapshot.json", members("a/")))}, "a.tar/a is not an incident bundle, only a part"),
    (lambda: members("a/") | {"a/snapshot.json": members()["snapshot.json"][:-99]}, "damaged: in snapshot.json"),
    (lambda: {"a.zip.gz": gzip.compress(SAMPLE.read_bytes())[:-99]}, "a.zip.gz is cut short"),
    (lambda: {"a.zip.gz": gzip.compress(SAMPLE.read_bytes())[:30]}, "a.zip.gz is cut short"),
    (lambda: {"a.zip.gz": gzip.compress(SAMPLE.read_bytes()[:-99])}, "a.zip.gz is cut short"),
    (lambda: {"a.tar": tarred(run_folder())[:2000]}, "a.tar is cut short"),
    (lambda: {"a.tar": tarred({"incident-001.zip": bytes(512), "incident-002.zip": b""})[:1024]}, "its end is missing"),
    (lambda: {"a.tar": tarred({"notes.txt": b"hello"})}, "not an incident bundle, and holds none"),
    (lambda: {"a.tgz": gzip.compress(tarred({"snapshot.json": bytes(2 << 20)}))}, "more than the limit of 1 MiB"),
    (lambda: {"a.tar": tarred({str(number): b"" for number in range(101)})}, "more than 100 members"),
    (lambda: {"a.tar": nested(5)}, "inside 4 archives"),
]  # fmt: skip


@pytest.mark.parametrize(("files", "message"), BAD_FORMS)
def test_a_part_of_a_bundle_or_an_archive_over_a_limit_gets_no_verdict(files, message, tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "MAX_UNPACKED_BYTES", 1 << 20)
    monkeypatch.setattr(archives, "MAX_MEMBERS", 100)
    result = doctor(tmp_path, files())
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


def test_unpacking_leaves_no_file_anywhere(verdict, tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    assert doctor(tmp_path, {"a.tar": tarred(members("../../../"))}).stdout == verdict
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["a.tar", "scratch"]


@pytest.fixture
def resolver(monkeypatch):
    """Knows the name `node-0`, as this machine, and asks nobody else."""
    asked, resolve = [], socket.getaddrinfo

    def getaddrinfo(host, *rest, **options):
        asked.append(host)
        if host not in ("node-0", "localhost", "127.0.0.1"):
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return resolve("127.0.0.1", *rest, **options)

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    monkeypatch.setattr(live_jobs, "local_jobs", list)
    return asked


def test_every_command_takes_a_bare_host_name(resolver):
    with Fleet(2) as fleet:
        variables = {"DISTOBS_PORT": str(fleet.port), "DISTOBS_TOKEN": fleet.service.control_token}
        for host in ("localhost", "node-0", "127.0.0.1"):
            for command in ("doctor", "top", "stacks"):
                result = CliRunner().invoke(main, [command, host, "--json"], env=variables)
                assert '"run_id": "simulated"' in result.stdout, result.stderr


@pytest.mark.parametrize(("target", "url"), [("node-0", "http://node-0:26000"), ("::1", "http://[::1]:26000")])
def test_a_bare_host_has_the_usual_port(resolver, target, url):
    assert live_jobs.find_job(target, config.load({})).url == url


def test_localhost_is_the_job_on_this_machine_whatever_its_port(resolver, monkeypatch):
    job = live_jobs.LiveJob("http://localhost:41234", "its-token", "run")
    monkeypatch.setattr(live_jobs, "local_jobs", lambda: [job])
    assert live_jobs.find_job("localhost", config.load({})) is job
    assert live_jobs.find_job("localhost:81", config.load({})).url == "http://localhost:81"


@pytest.mark.parametrize(
    "target",
    ["incident-01.zip", "incident-001", "a.tar.gz", "out/run", "out/12:30/a", "./out", "~/out", "4242", "42.0"],
)
def test_a_mistyped_file_or_job_id_is_not_looked_up_as_a_host(resolver, target):
    result = CliRunner().invoke(main, ["doctor", target])
    assert (result.exit_code, resolver) == (2, [])
    assert f"{target} is no file, folder, running job or known host" in result.stderr


def test_a_name_that_nothing_has_gets_the_same_error(resolver):
    result = CliRunner().invoke(main, ["top", "brave-otter-4821"])
    assert (result.exit_code, "is no file, folder, running job or known host" in result.stderr) == (2, True)


def test_doctor_and_stacks_load_neither_rules_nor_http_before_they_know_their_subject():
    script = "import sys, distobs.cli.main, distobs.cli.stack_listing; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "distobs.cli.subjects" in loaded
    assert {"distobs.diagnosis", "requests"}.isdisjoint(loaded)


@pytest.mark.parametrize("wrap", [zipped, tarred])
def test_a_bundles_stderr_is_shown_as_text_on_its_page(wrap, tmp_path):
    (tmp_path / "incident").write_bytes(wrap(members() | {"stderr.txt": b"<b>disk full</b>\x1b[2J\xff"}))
    page = tmp_path / "page.html"
    result = CliRunner().invoke(main, ["doctor", str(tmp_path / "incident"), "--html", str(page)])
    assert (result.exit_code, "stderr.txt" in result.output) == (1, True)
    assert "&lt;b&gt;disk full&lt;/b&gt;\\x1b[2J" in page.read_text()
    assert "stderr.txt" not in CliRunner().invoke(main, ["doctor", str(SAMPLE)]).output
