"""The back end of the compiler: planning, specialization and the queries that need them.

It needs numpy alone. A generated module imports it on demand.
"""
