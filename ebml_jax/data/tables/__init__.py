"""A user's table: file → one Arrow table → typed columns → tasks.

Each module imports only earlier ones: sheet, delimited, reading, values, columns, labelled_rows, table.
"""
