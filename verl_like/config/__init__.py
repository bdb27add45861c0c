"""Settings: the schema, verl's spellings, and checks."""
