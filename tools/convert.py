"""The same as ``mmpolyp convert``."""

import sys

from mmpolyp.cli import main

if __name__ == '__main__':
    main(['convert', *sys.argv[1:]])
