"""Run one of our commands on an emulated GPU. For example:

python -m tests.support.fake_cuda sm_90 runtime.rollout --engine dit.kernels --frames 3
"""

import argparse
import runpy
import sys
import tempfile

from tests.support import fake_cuda

parser = argparse.ArgumentParser(prog="python -m tests.support.fake_cuda", description=__doc__)
parser.add_argument("--cuda", type=float, default=12.0, help="the driver's version")
parser.add_argument("arch", help="the GPU, such as sm_90")
parser.add_argument("command", nargs=argparse.REMAINDER)
args = parser.parse_args()

with tempfile.TemporaryDirectory() as folder:
    driver = fake_cuda.FakeDriver(fake_cuda.build(folder))
driver["capability"] = int(args.arch.removeprefix("sm_"))
driver["version"] = 1000 * int(args.cuda) + 10 * round(args.cuda % 1 * 10)
driver["hook_all"] = 1
print(f"EMULATED {args.arch}: no GPU is used, and any times mean nothing", file=sys.stderr)
sys.argv = args.command
runpy.run_module(args.command[0], run_name="__main__", alter_sys=True)
