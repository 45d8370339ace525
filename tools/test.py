"""The same as ``mmpolyp test``."""

import sys

from mmpolyp.cli import main

if __name__ == '__main__':
    main(['test', *sys.argv[1:]])
