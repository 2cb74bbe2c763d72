"""Python programs that use gpurun's API on the stand-in driver."""

import sys
import textwrap

PRELUDE = """
import ctypes, json, os, subprocess, sys, threading, time, gpurun
def use_cuda():
    cuda, context = ctypes.CDLL('libcuda.so.1'), ctypes.c_void_p()
    assert cuda.cuInit(0) == cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    return os.environ.get('CUDA_VISIBLE_DEVICES')
def states(): return [gpu['state'] for gpu in gpurun.status()['gpus']]
def until(condition):
    while not condition(): time.sleep(0.02)
def until_file(name): until(lambda: os.path.exists(name))
def say(*words): os.write(1, (' '.join(map(str, words)) + '\\n').encode())
def meet(count):
    '''Wait until this many processes have got here.'''
    open(f'met.{os.getpid()}', 'w').close()
    until(lambda: sum(name.startswith('met.') for name in os.listdir()) >= count)
"""


def source(code):
    return PRELUDE + textwrap.dedent(code)


def script(code):
    return sys.executable, "-uc", source(code)
