"""Data frames and tables of time steps, converted to typed columns."""
