"""`distobs diff --align`, on one causal model that is served, and trained, in different batches."""

import itertools
import json
import math
import shutil

import pytest
import torch
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from distobs.cli.main import main
from distobs.dumper.core import Dumper
from distobs.tensor_diff.tokens.pairing import paired
from distobs.tensor_diff.tokens.sequences import TokenSequence

EMBEDDING = torch.randn(20, 6, generator=torch.Generator().manual_seed(0))
TEXTS = {"x": [1, 2, 3, 4, 5], "y": [1, 6, 7, 8, 9], "z": [1, 9, 9, 2, 3]}
# Each step's requests, with the positions that it computes. Two prompts, then a late one beside a decoded token.
SCHEDULE = [
    [("x", 0, 2), ("y", 0, 3)],
    [("x", 2, 3), ("y", 3, 4)],  # whose positions follow each other, as those of one request would
    [("z", 0, 4), ("y", 4, 5), ("x", 3, 4)],
    [("x", 4, 5), ("z", 4, 5)],
]


def hidden_of(ids):
    """Like a transformer's, a token's state depends on all tokens before it."""
    return EMBEDDING[torch.as_tensor(ids)].cumsum(-2)


@pytest.fixture
def record(tmp_path):
    numbers = itertools.count()

    def record(steps, **settings):
        """Each step is `{name: value}`, or `{name: (value, arguments)}`."""
        name = f"run{next(numbers)}"
        dumper = Dumper({"enable": True, "dir": tmp_path, "exp_name": name, "enable_output_console": False}, {})
        dumper.configure(**settings)
        for step in steps:
            for key, entry in step.items():
                value, arguments = entry if isinstance(entry, tuple) else (entry, {})
                dumper.dump(key.strip(), value, **arguments)
            dumper.step()
        dumper.close()
        return tmp_path / name

    return record


def served(schedule=SCHEDULE, padding=0, named_by="rids"):
    for step in schedule:
        ids = [token for name, start, end in step for token in TEXTS[name][start:end]] + [0] * padding
        positions = [at for _, start, end in step for at in range(start, end)] + [0] * padding
        hidden = [hidden_of(TEXTS[name])[start:end] for name, start, end in step]
        names = [name for name, _, _ in step]
        yield {
            "input_ids": torch.tensor(ids),
            "seq_lens": torch.tensor([end for _, _, end in step]),
            "positions": torch.tensor(positions),
            named_by: names if named_by == "rids" else torch.tensor(list(map(ord, names))),
            "hidden": torch.cat([*hidden, torch.full((padding, 6), math.nan)]),
        }


def batched(names="zxy"):
    ids = torch.tensor([TEXTS[name] for name in names])
    return {"input_ids": ids, "hidden": hidden_of(ids)}


def cli(*arguments):
    return CliRunner().invoke(main, ["diff", *map(str, arguments)], catch_exceptions=False)


def diff(*arguments, align="tokens"):
    result = cli(*arguments, "--align", align, "--json")
    assert cli(*arguments, "--align", align, "--all").exit_code == result.exit_code
    return json.loads(result.stdout)


def rearranged(form):
    step = batched()
    ids = step["input_ids"]
    hidden = step["hidden"]
    packed = {"input_ids": ids.view(1, -1), "hidden": hidden.view(-1, 1, 6)}
    return {
        "batch first": [step],
        "sequence first": [step | {"hidden": hidden.transpose(0, 1)}],
        "by dims": [step | {"hidden": (hidden.permute(2, 1, 0), {"dims": "h s b"})}],
        "packed": [packed | {"cu_seqlens_q": torch.tensor([0, 5, 10, 15])}],
        "packed by positions": [packed | {"position_ids": torch.arange(5).repeat(1, 3)}],
        "one a step": [batched(name) for name in "yzx"],
        "generated": [
            {"input_ids": ids[:, at], "position_ids": torch.arange(5)[None, at], "hidden": hidden[:, at]}
            for at in (slice(0, 3), slice(3, 4), slice(4, 5))
        ],
        "served with padding": served(padding=2, named_by="req_pool_indices"),
    }[form]


@pytest.mark.parametrize("form", [
    "batch first", "sequence first", "by dims", "packed", "packed by positions", "one a step", "generated",
    "served with padding",
])  # fmt: skip
def test_the_same_sequences_agree_however_they_are_batched(record, form):
    found = diff(record(served()), record(rearranged(form)))
    assert (found["status"], found["compared"]) == ("same", 1), found
    assert found["notes"][0] == "Aligned 15 tokens in 3 sequences; A has 15 tokens, and B has 15."


def test_a_wrong_token_is_found_in_the_steps_of_both_runs(record, tmp_path):
    steps = list(served())
    steps[2]["hidden"][4, 1] += 1  # the last of y
    runs = record(steps), record([batched() | {"loss": torch.tensor(1.0)}])
    found = diff(*runs, "--html", tmp_path / "report.html")
    first = found["first_divergence"]
    assert (first["name"], first["step"], first["step_b"], first["worst"]["index"]) == ("hidden", 2, 0, [4, 1])
    assert first["note"] == "that is token 4 of step 2 in A, and token 14 of step 0 in B (id 9)"
    assert "over all steps" in (tmp_path / "report.html").read_text()
    assert "try --align tokens" in " ".join(cli(*runs).stdout.split())


def test_data_parallel_ranks_against_one_rank(record):
    """The second rank's files are those of another run, under its number."""
    both = record([batched("zx")])
    for path in record([batched("y")]).glob("*.pt"):
        shutil.copy(path, both / path.name.replace("rank=0", "rank=1"))
    found = diff(record([batched()]), both)
    assert (found["status"], found["notes"][0][:17]) == ("same", "Aligned 15 tokens")


def test_what_has_no_partner_or_no_tokens_is_said(record):
    cached = [[("x", 0, 3), ("y", 2, 5)]]
    loss = {"loss": torch.tensor(1.0)}
    runs = record(step | loss for step in served(cached)), record([batched() | loss])
    found = diff(*runs)
    notes = " ".join(found["notes"])
    assert [each["status"] for each in found["tensors"]] == ["identical", "only_in_a", "only_in_b"]
    assert "Aligned 3 tokens in 1 sequence" in notes and "lacks the beginning of 1" in notes
    assert "No partner for 2 sequences of B" in notes and "no row for each token: loss" in notes
    assert (found["status"], diff(*runs, "--allow-missing")["status"]) == ("different", "same")


def test_each_model_of_speculative_decoding_has_its_own_tokens(record):
    def step(draft, target):
        tagged = {f"{name} ": (value, {"spec_role": "draft"}) for name, value in batched(draft).items()}
        return tagged | {name: (value, {"spec_role": "target"}) for name, value in batched(target).items()}

    found = diff(record([step("xy", "xyz")]), record([step("yx", "zyx")]))
    assert (found["status"], found["compared"]) == ("same", 2)


@pytest.mark.parametrize(("change", "settings", "reason"), [
    ({"input_ids ": torch.tensor([[3]])}, {}, "several batches"),
    ({"input_ids": "text"}, {}, "not a tensor"),
    ({"cu_seqlens_q": torch.tensor([0, 99])}, {}, "do not fit"),
    ({"position_ids": torch.rand(3, 5)}, {}, "not whole numbers"),
    ({"hidden": torch.ones(2, 6)}, {}, "in B it has no row for each token"),
    ({}, {"stats_only": True}, "only statistics"),
])  # fmt: skip
def test_what_cannot_be_aligned_is_undecided(record, change, settings, reason):
    found = diff(record([batched()]), record([batched() | change], **settings))
    assert found["status"] == "unknown" and reason in found["tensors"][0]["note"]


def test_steps_are_put_end_to_end_without_ids(record):
    hidden = hidden_of([TEXTS["x"], TEXTS["y"]])
    whole = record([{"hidden": (hidden, {"dims": "b s h"})}])
    parts = [hidden[:, :3], hidden[:, 3:4]]
    (row,) = diff(whole, record({"hidden": (part, {"dims": "b s h"})} for part in parts), align="steps")["tensors"]
    assert (row["status"], row["note"]) == ("identical", "4 of 5 tokens were compared")
    wrong = record({"hidden": (part + step, {"dims": "b s h"})} for step, part in enumerate(parts))
    assert diff(whole, wrong, align="steps")["first_divergence"]["step_b"] == 1
    (row,) = diff(whole, record([{"hidden": hidden}]), align="steps")["tensors"]
    assert row["status"] == "unchecked" and "--dims" in row["note"]
    refused = cli(whole, wrong, "--align", "tokens")
    assert refused.exit_code == 2 and "has no input_ids" in refused.stderr
    assert cli(whole, wrong, "--align", "steps", "--step-offset", 1).exit_code == 2


@given(*[st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=4), max_size=6)] * 2)
def test_sequences_pair_once_and_only_with_their_beginnings(left, right):
    def fit(one, other):
        return all(x == y for x, y in zip(one.ids, other.ids, strict=False))

    a, b = ([TokenSequence(ids=ids) for ids in side] for side in (left, right))
    pairs = paired(a, b)
    taken = {sequence for pair in pairs for sequence in pair}
    assert len(taken) == 2 * len(pairs) and all(fit(*pair) for pair in pairs)
    assert not any(fit(one, other) for one in set(a) - taken for other in set(b) - taken)
