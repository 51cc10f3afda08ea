"""What a real rank writes fits the declarations, which a reader would otherwise answer by leaving something out."""

import json
import subprocess
import sys

from distobs.agent.rank.file import RankFile
from distobs.protocol import layout, records, slots
from support.jobs import torchrun

SCRIPT = """
import contextlib, prometheus_client, distobs
from distobs import debug, dumper
from distobs.probe.shm.recorder import recorder
from distobs.protocol import layout
prometheus_client.Counter("requests", "Served.", ["path"]).labels("/").inc()
toy.join()
debug.start_debug_server(port=0)
model, optimizer = toy.ddp()
dist.all_to_all_single(torch.ones(1), torch.ones(1))
compiled = torch.compile(lambda x: (x + 1, print(end=""), x * 2), backend="eager", dynamic=False)
for size, batch in enumerate(toy.batches(3), start=1):
    with distobs.span("train"):
        compiled(torch.ones(size))
    distobs.knob("scale", 1.0)
    dumper.dump("inputs", batch[0])
    distobs.histogram("sizes").observe(size)
    toy.train_step(model, optimizer, batch)
torch.save(model.state_dict(), "weights.pt")
(torch.ones(1, requires_grad=True) * float("nan")).sum().backward()
with contextlib.suppress(RuntimeError):
    model(torch.ones(1, 1, 77))
with contextlib.suppress(SystemExit):
    sys.exit(3)
while not all(recorder.memory[layout.SLOTS[name][0]] for name in ("registry", "dumper", "samples")):
    time.sleep(0.05)
open(PATH, "wb").write(recorder.memory)
reached("written")
gate()
"""


def as_json(document):
    return json.loads(json.dumps(document))


def test_a_reader_gets_every_key_that_a_real_rank_writes(launch, tmp_path):
    path = tmp_path / "copy.rank"
    launch(
        f"PATH = {str(path)!r}{SCRIPT}",
        torchrun(1),
        DISTOBS_REGISTRY="1",
        DISTOBS_DUMPER_ENABLE="1",
        DISTOBS_DUMPER_DIR=str(tmp_path),
    ).reached("written")
    file = RankFile(path)

    written = {slot: file.unchecked_slot(slot.name) for slot in slots.ALL}
    unwritten = {slot for slot, document in written.items() if document is None}
    assert unwritten == {slots.DEVICE, slots.DEVICE_STATE, slots.DEVICE_WINDOWS, slots.CONTROL, slots.SUSPENDED}
    for slot, document in written.items():
        assert as_json(file.slot(slot)) == document, slot.name

    table = path.read_bytes()[layout.TABLE_AT : layout.RING_AT].rstrip(b"\0").splitlines()
    read = [[kind.name, *entry] for kind in records.ALL for entry in file.records(kind).items()]
    assert all(file.records(kind) for kind in records.ALL)
    assert sorted(as_json(read)) == sorted(map(json.loads, table))


def test_the_declarations_load_without_msgspec():
    modules = ", ".join(f"distobs.protocol.{name}" for name in ("layout", "slots", "records", "control"))
    script = f"import sys, {modules}; print('msgspec' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


LOOSELY_TYPED = """
from distobs import debug
from distobs.debug._frontend import DebugHandler, NavLink
from distobs.probe.shm.recorder import recorder

class Yearly(DebugHandler):
    def routes(self):
        return []

    def nav_links(self):
        return [NavLink("/yearly", 2024)]

try:
    torch.distributed.init_process_group("gloo", init_method=f"file://{PATH}.store", rank=0, world_size=2 / 2)
except RuntimeError:
    debug.start_debug_server(port=0, worker_port=False, handlers=[Yearly()], start_method="fork")
    open(PATH, "wb").write(recorder.memory)
    reached("written")
gate()
"""


def test_loosely_typed_arguments_of_the_script_cost_no_slot(launch, tmp_path):
    path = tmp_path / "copy.rank"
    launch(f"PATH = {str(path)!r}{LOOSELY_TYPED}", torchrun(1)).reached("written")
    file = RankFile(path)

    assert file.slot(slots.IDENTITY)["confirmed"]
    assert file.slot(slots.FRONTEND)["links"] == [("/yearly", "2024")]
