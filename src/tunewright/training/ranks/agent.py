"""torchrun, with a report for any rank that a signal killed, since such a rank could not write its own."""

import signal
import sys

from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.run import parse_args, run

from tunewright.training.ranks.environment import Report

if __name__ == "__main__":
    try:
        run(parse_args(sys.argv[1:]))
    except ChildFailedError as error:
        for rank, failure in error.failures.items():
            if failure.exitcode < 0 and -failure.exitcode != signal.SIGTERM:
                name = signal.Signals(-failure.exitcode).name
                message = f"Rank {rank} was killed by {name}.\n"
                if name == "SIGKILL":
                    message += "The kernel does that when the host runs out of memory. "
                Report(secondary=False, message=f"{message}The same command resumes the run.").send()
        sys.exit(1)
