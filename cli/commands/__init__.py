"""The commands of `cil`.

A command's docstring is its help text, and each parameter is documented by its own `help`. A command imports large
libraries inside its function, so that `cil --help` and the commands that load no encoder start quickly.
"""
