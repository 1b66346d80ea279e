"""Runs a CPU backward on a thread of its own, as CUDA does. Use it as `pytest -p tests.engine_thread`; it needs g++.

Like a device's thread, that one was not started through `threading`, and inherits ATen's thread-local state alone.
"""

import _thread
import ctypes
import os
import subprocess
import sys
from pathlib import Path
from queue import SimpleQueue

import torch

SOURCE = """
#include <ATen/ThreadLocalState.h>
extern "C" {
void* capture() { return new at::ThreadLocalState(); }
void within(at::ThreadLocalState* state, void (*work)()) {
  { at::ThreadLocalStateGuard guard(*state); work(); }
  delete state;
}
}
"""
WORK = ctypes.PYFUNCTYPE(None)


def build():
    library, home = Path(sys.prefix, f"engine-thread-{torch.__version__}.so"), Path(torch.__file__).parent
    if not library.exists():
        draft = library.with_suffix(f".{os.getpid()}")
        abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"
        flags = ["-std=c++20", "-shared", "-fPIC", abi, f"-I{home}/include", f"-L{home}/lib", "-ltorch_cpu", "-lc10"]
        subprocess.run(["g++", "-x", "c++", "-", *flags, "-o", draft], input=SOURCE, text=True, check=True)
        draft.replace(library)
    native = ctypes.PyDLL(str(library))
    native.capture.restype, native.within.argtypes = ctypes.c_void_p, [ctypes.c_void_p, WORK]
    return native


class Engine:
    def __init__(self, real):
        self.real, self.native, self.process = real, build(), None

    def __getattr__(self, name):
        return getattr(self.real, name)

    def serve(self, jobs):
        while True:
            state, work, done = jobs.get()
            self.native.within(state, work)
            done.put(None)

    def run_backward(self, *args, **kwargs):
        if self.process != os.getpid():  # a thread does not survive a fork
            self.process, self.jobs = os.getpid(), SimpleQueue()
            self.thread = _thread.start_new_thread(self.serve, (self.jobs,))
        if _thread.get_ident() == self.thread:
            return self.real.run_backward(*args, **kwargs)
        calls, results, errors, done = [(args, kwargs)], [], [], SimpleQueue()

        def work():
            given, options = calls.pop()
            try:
                results.append(self.real.run_backward(*given, **options))
            except BaseException as error:
                errors.append(error)

        self.jobs.put((self.native.capture(), WORK(work), done))
        done.get()
        if errors:
            raise errors.pop()
        return results.pop()


torch.autograd.Variable._execution_engine = Engine(torch.autograd.Variable._execution_engine)
