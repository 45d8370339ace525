"""``python -m mmpolyp.cli.launch ARGS`` runs ``torchrun``, and prints each error once, last."""

import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from mmpolyp.cli import ERROR_FILE_VARIABLE, startup


def main() -> None:
    """Start the processes that the arguments describe, and wait for them."""
    startup.preload_module('torch.distributed.run')
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    with TemporaryDirectory() as directory:
        error_file = Path(directory, 'errors')
        os.environ[ERROR_FILE_VARIABLE] = str(error_file)
        try:
            run.run(run.parse_args(sys.argv[1:]))
        except ChildFailedError as failure:
            lines = error_file.read_text('utf-8').splitlines() if error_file.exists() else []
            # Every worker often reports the same input error. A crash has its own traceback.
            sys.exit('\n'.join(dict.fromkeys(lines)) or str(failure))


if __name__ == '__main__':
    main()
