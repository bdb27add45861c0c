# The defaults are in the schema. This file gives other configs a name to inherit from.
