"""``python -m mmpolyp``"""

from mmpolyp.cli import main

if __name__ == '__main__':
    main()
