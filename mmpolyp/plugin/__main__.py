"""``python -m mmpolyp.plugin SCRIPT [ARGS]`` runs a script with the plugin already imported.

mmdet's ``test.py`` and analysis tools import mmcv's ops before they read ``custom_imports``.
"""

import runpy
import sys

if __name__ == '__main__':
    sys.argv.pop(0)
    if not sys.argv:
        sys.exit('usage: python -m mmpolyp.plugin SCRIPT [ARGS]')
    runpy.run_path(sys.argv[0], run_name='__main__')
