import asyncio
import subprocess
import sys

import pytest

from distobs.host.py_spy import Spy, SpyError

SCRIPT = """
import _thread, time
_thread.start_new_thread(time.sleep, (600,))  # has neither a name nor a frame
def wait(step):
    print(flush=True)
    time.sleep(600)
wait(7)
"""


def test_all_that_py_spy_prints_is_parsed():
    with subprocess.Popen([sys.executable, "-c", SCRIPT], stdout=subprocess.PIPE) as child:
        try:
            child.stdout.readline()
            threads = asyncio.run(Spy().threads(child.pid, 30, "--locals"))
        finally:
            child.kill()
    (frame,) = (frame for thread in threads for frame in thread.frames if frame.function == "wait")
    assert [(variable.name, variable.repr) for variable in frame.locals] == [("step", "7")]


@pytest.mark.parametrize("output", ["", '[{"pid": 1, "frames": 3}]'])
def test_output_that_cannot_be_parsed_is_a_failure_after_which_the_ranks_handler_is_asked(output):
    class Garbled(Spy):
        async def dump(self, *_):
            return output

    with pytest.raises(SpyError) as raised:
        asyncio.run(Garbled().threads(1, 1))
    assert not raised.value.refused
