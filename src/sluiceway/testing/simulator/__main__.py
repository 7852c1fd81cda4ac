"""The child of `SimulatorProcess`. It ends with its standard input, and so with its parent."""

import resource
import sys

from .server import Simulator

if __name__ == "__main__":
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 10_240), most_files))
    with Simulator(port=int(sys.argv[1])) as simulator:
        print(simulator.port, flush=True)
        sys.stdin.read()
