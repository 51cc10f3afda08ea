from distobs.host.py_spy import SpyFrame, SpyThread
from distobs.host.thread_choice import MAX_FRAMES, MAX_THREADS, chosen_frames, chosen_threads, loader_workers

LIBRARY = "/venv/lib/python3.11/site-packages/pool.py"


def thread(name, *places):
    return SpyThread(1, [SpyFrame(file, line, "f") for file, line in places], name)


def test_a_crowd_of_threads_pushes_out_neither_the_training_thread_nor_one_that_differs():
    pool = [thread(f"pool-{number}", (LIBRARY, 1)) for number in range(3 * MAX_THREADS)]
    varied = [thread(f"varied-{number}", (LIBRARY, number)) for number in range(MAX_THREADS)]
    special = [thread("writer", ("/src/train.py", 9)), thread("trainer", (LIBRARY, 1)), thread("MainThread")]
    chosen = chosen_threads(pool + varied + special, lambda each: each.thread_name == "trainer")
    assert len(chosen) == MAX_THREADS
    assert {each.thread_name for each in chosen[:3]} == {"trainer", "MainThread", "writer"}


def test_the_users_line_is_kept_under_a_librarys_deep_recursion():
    frames = chosen_frames(thread("MainThread", *[(LIBRARY, 1)] * 900, ("/src/train.py", 7)).frames)
    assert len(frames) <= MAX_FRAMES
    assert (frames[0], frames[-1]) == (SpyFrame(LIBRARY, 1, "f"), SpyFrame("/src/train.py", 7, "f"))


def test_a_forked_loader_worker_loses_its_parents_frames():
    frames = [SpyFrame(LIBRARY, 1, function) for function in ("fetch", "_worker_loop", "train")]
    workers = loader_workers([thread("Feeder", (LIBRARY, 1)), SpyThread(1, frames, "MainThread")])
    assert workers == [SpyThread(1, frames[:2], "DataLoader worker")]
