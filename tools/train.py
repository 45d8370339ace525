"""The same as ``mmpolyp train``."""

import sys

from mmpolyp.cli import main

if __name__ == '__main__':
    main(['train', *sys.argv[1:]])
