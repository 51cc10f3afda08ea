"""The page, the API and the command group a real job's stacks alike."""

import re

from support.jobs import torchrun

SCRIPT = """
    rank = int(os.environ["RANK"])
    sys.path.insert(0, f"node{rank}")
    import work
    reached("waiting")
    work.wait()
"""
SAME = "import time\ndef wait():\n    time.sleep(600)\n"
OTHER = "import time\ndef wait():\n    time.sleep(700)\n"


def test_the_same_code_in_two_folders_is_one_group_everywhere_and_other_code_of_that_name_is_not(launch, tmp_path):
    for rank, source in enumerate([SAME, SAME, OTHER]):
        (tmp_path / f"node{rank}").mkdir()
        (tmp_path / f"node{rank}" / "work.py").write_text(source)
    job = launch(SCRIPT, torchrun(3), folder=tmp_path)
    job.reached("waiting", 3)

    def settled():
        groups = job.get("/api/v1/stacks").json()["groups"]
        waiting = [group["ranks"] for group in groups if "sleep" in group["threads"][0]["frames"][0]["text"]]
        return sum(map(len, waiting)) == 3 and waiting

    assert job.until(settled) == [[2], [0, 1]]
    tree = job.get("/stacks").text.partition('id="threads"')[0]
    branches = re.findall(r'class="branch-ranks"><a [^>]*>(.*?)</a>', tree)
    assert [branch.lower() for branch in branches] == ["ranks 0-2", "rank 2", "ranks 0-1"]
    for flags in ((), ("--all",)):
        headings = re.findall(r"^Ranks? [\d,-]+(?= \(|$)", job.cli("stacks", *flags).stdout, re.M)
        assert headings == ["Rank 2", "Ranks 0-1"]
