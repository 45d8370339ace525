"""The shipped configs, installed as ``mmpolyp.configs``."""
