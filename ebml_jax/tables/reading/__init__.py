"""A user's table: file → one Arrow table → typed columns → tasks.

Each module imports only earlier ones: sheet; headers; the formats (delimited, workbooks, frames, structures);
sources; values; numbers, dates and categories; columns; labels; labelled_rows; recipe.
"""
