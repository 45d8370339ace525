# The standard recipe without its teacher, and so without the pool.
_base_ = 'standard.py'

time_scaling = dict(min_factor=0.2)
teacher = None
