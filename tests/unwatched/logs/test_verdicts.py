"""The verdict on each sample log, as it was written and as it reaches people."""

import gzip
import itertools
import json
import re

import pytest

from distobs.unwatched import logs
from support.logs import behind, doctor_on, steps, traceback, victim
from support.logs.cases import CASES, KEY, died

EXIT_CODES = {"healthy": 0, "warning": 1, "critical": 1, "unknown": 2}
BAR = "\r 31%|███       | 31/100 [00:12<00:30,  2.5it/s]"
FORMS = {
    "gzip": lambda text: gzip.compress(text.encode()),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "bom": lambda text: text.encode("utf-8-sig"),
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "gzipped utf-16": lambda text: gzip.compress(text.encode("utf-16")),
    "no last newline": lambda text: text.rstrip("\n"),
    "colours": lambda text: behind("\x1b[1;31m", text.replace("\n", "\x1b[0m\n")),
    "progress bars": lambda text: re.sub(r"(?m)^(?=\S)", BAR, text),
    "a logger's times": lambda text: behind("[2026-12-03 10:51:19,123] ", text),
    "a web page": lambda text: text.replace("  ", "\xa0 "),
    "a hole": lambda text: "\0" * 5000 + text,
    "timestamps": lambda text: behind("2026-12-03T10:51:19.123456789Z ", text),
    "kubectl": lambda text: behind("[pod/train-0/pytorch] 2026-12-03T10:51:19.123456789Z ", text),
}


@pytest.mark.parametrize("name", CASES)
def test_the_verdict(name, tmp_path):
    case = CASES[name]
    verdict = doctor_on(tmp_path, case.text)
    assert verdict.brief == case.brief
    assert verdict.exit_code == EXIT_CODES[verdict.document["status"]]
    assert case.says in json.dumps(verdict.document) + verdict.notes
    if verdict.document["findings"]:
        finding = verdict.finding
        assert finding["severity"] == verdict.document["status"] == case.severity
        assert case.hosts in (None, finding["hosts"])
        assert case.line is None or finding["where"][0]["line"] == case.line
        assert set(finding["ranks"]).isdisjoint(finding["waiting_ranks"])


def differing(folder, change, cases=CASES):
    return [name for name, case in cases.items() if doctor_on(folder, change(case.text)).brief != case.brief]


@pytest.mark.parametrize("form", FORMS)
def test_the_form_of_a_log_does_not_change_its_verdict(form, tmp_path):
    assert differing(tmp_path, FORMS[form]) == []


@pytest.mark.parametrize("prefix", ["0: ", " 0: ", "node-1: ", "(TaskRunner pid=40) ", "trainer-1  | "])
def test_a_launchers_log_reads_the_same_behind_a_label(prefix, tmp_path):
    under_torchrun = {
        name: case for name, case in CASES.items() if "Root Cause" in case.text and "\n0: " not in case.text
    }
    assert len(under_torchrun) > 30
    assert differing(tmp_path, lambda text: behind(prefix, text), under_torchrun) == []


def test_a_failure_is_found_in_the_middle_of_a_large_log(tmp_path, monkeypatch):
    monkeypatch.setattr(logs, "SMALL_BYTES", 0)
    monkeypatch.setattr(logs, "EDGE_BYTES", 0)
    chatter = "NCCL INFO Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM\n" * 1000
    names = [name for name in CASES if name.startswith(("gloo", "rank ", "RAS: behind")) or "CUDA" in name]
    assert differing(tmp_path, lambda text: chatter + text + chatter, {name: CASES[name] for name in names}) == []


@pytest.mark.parametrize("label", ["[rank%d]: ", "%d: ", "[default%d]:", "[1,%d]<stderr>:", "[default%d]:[rank%d]: "])
def test_tracebacks_that_are_mixed_line_by_line_are_told_apart(label, tmp_path):
    texts = [victim(None), traceback(None, KEY), victim(None, line=71)]
    printed = [behind(label.replace("%d", str(rank)), text).splitlines(True) for rank, text in enumerate(texts)]
    mixed = itertools.zip_longest(*printed, ["INFO: saving\n"] * 9, fillvalue="")
    verdict = doctor_on(tmp_path, steps() + "".join(itertools.chain(*mixed)))
    assert verdict.brief == died("exception", 1)
    assert [place["line"] for place in verdict.finding["where"]] == [58, 90]
    assert verdict.finding["waiting_ranks"] == [0, 2]


def test_no_cut_of_a_log_blames_only_a_victim(tmp_path):
    text = CASES["gloo worker_raises"].text.encode()
    for part in (each for cut in range(50, len(text), 211) for each in (text[:cut], text[cut:])):
        findings = doctor_on(tmp_path, part).document["findings"]
        assert all(1 in finding["ranks"] or not finding["ranks"] for finding in findings), part
