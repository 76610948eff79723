"""Reads delimited text, for both `load` and data files. It knows nothing about models.

`dialect` splits records and finds the header, `csv_file` reads batches of text columns, `cells`
interprets the text of a cell, and `totals` reports a footer row.
"""
