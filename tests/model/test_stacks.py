import msgspec

from distobs.model.frames.stacks import SameFrames, group_stacks, join_groups
from distobs.model.snapshot import Frame, Stacks, Thread


def at(file, line=7, text="work()", role="training"):
    return Stacks([Thread("Main", (Frame(file, line, "main", text),), role)])


def grouped(*stacks):
    return [group.ranks for group in group_stacks(dict(enumerate(stacks)))]


def test_the_same_code_in_different_folders_is_one_group():
    assert grouped(at("/node0/train.py"), at("/node1/train.py"), at("/node1/train.py", line=8)) == [[2], [0, 1]]


def test_different_files_of_one_name_stay_apart():
    assert grouped(at("/data/utils.py", text="load()"), at("/model/utils.py", text="build()")) == [[0], [1]]


def test_files_of_one_name_stay_apart_if_no_text_shows_that_they_are_alike():
    assert grouped(at("/data/utils.py", text=""), at("/model/utils.py", text="")) == [[0], [1]]


def test_a_librarys_file_is_known_by_its_path_in_the_library():
    files = ["/a/site-packages/lib/x/api.py", "/b/site-packages/lib/x/api.py", "/a/site-packages/lib/y/api.py"]
    assert grouped(*map(at, files)) == grouped(*(at(file, text="") for file in files)) == [[2], [0, 1]]


def test_ranks_at_one_path_and_line_are_never_parted():
    assert grouped(at("/a/train.py"), at("/b/train.py"), at("/b/train.py", text="")) == [[0, 1, 2]]


def test_a_file_whose_text_one_node_could_not_read_is_still_one_file():
    assert grouped(at("/code/train.py"), at("/code/train.py", text="")) == [[0, 1]]


def test_roles_and_errors_part_groups_and_the_order_of_threads_does_not():
    threads = [*at("/a.py").threads, *at("/b.py", role="other").threads]
    assert grouped(Stacks(threads), Stacks(threads[::-1])) == [[0, 1]]
    assert grouped(at("/a.py"), at("/a.py", role="other")) == [[0], [1]]
    assert grouped(Stacks(error="late"), Stacks(error="refused"), None, Stacks(error="late")) == [[1], [0, 3]]


def test_the_groups_of_nodes_are_joined_and_left_as_they_were():
    of_nodes = [([4, 5], at("/node1/train.py")), ([0, 1], at("/node0/train.py"))]
    assert join_groups(of_nodes) == [([0, 1, 4, 5], at("/node1/train.py"))]
    assert [ranks for ranks, _ in of_nodes] == [[4, 5], [0, 1]]


def test_a_group_travels_as_a_pair():
    stacks = at("/train.py")
    assert msgspec.msgpack.encode(group_stacks({3: stacks})) == msgspec.msgpack.encode([([3], stacks)])


def test_frames_are_replaced_by_the_first_of_the_same_code():
    first, moved, edited = Frame("/a/t.py", 1, "f", "x"), Frame("/b/t.py", 1, "f", "x"), Frame("/a/t.py", 1, "f", "y")
    assert SameFrames()((first, moved, edited)) == (first, first, edited)
