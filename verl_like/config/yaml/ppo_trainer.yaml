# The defaults are in schema.py. This file gives other configs a name to inherit from.
