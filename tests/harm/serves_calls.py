"""Trains in a pool's thread, with calls that raise, and looks at what becomes of their exceptions and tensors."""

import concurrent.futures
import gc
import inspect
import multiprocessing.connection
import pickle
import sys
import threading
import traceback
import weakref

import torch
from tiny import model, step

tensors = []


class Nosy(Exception):
    def __str__(self):
        print("asked for its text")
        return "nosy"


def fail():
    activations = torch.ones(3)
    tensors.append(weakref.ref(activations))
    raise Nosy(activations)


gc.disable()
with concurrent.futures.ThreadPoolExecutor(1) as pool:
    pool.submit(step).result()
    error = pool.submit(fail).exception()
    print([frame.name for frame in traceback.extract_tb(error.__traceback__)], error.__context__)
    print(traceback.format_exception_only(error))
    del error
    pool.submit(step).result()
    print("freed:", tensors[0]() is None, "tracer:", pool.submit(sys.gettrace).result(), sys.getprofile())

here, there = multiprocessing.connection.Pipe()
here.send(obj=3)
print(there.recv(), inspect.signature(here.send), traceback.TracebackException.__init__.__qualname__)
print(pickle.loads(pickle.dumps(concurrent.futures.Future.set_exception)) is concurrent.futures.Future.set_exception)
print(threading.excepthook is threading.__excepthook__, threading.excepthook.__name__)

earlier = threading.excepthook
threading.excepthook = lambda arguments: print("a thread raised", arguments.exc_type.__name__)
thread = threading.Thread(target=fail)
thread.start()
thread.join()
threading.excepthook = earlier
print(model.weight.sum().item())
