"""The results of ``mmpolyp compare``: statistics, tables and figures."""
