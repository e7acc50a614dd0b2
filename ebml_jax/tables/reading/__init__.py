"""A user's table: file → one Arrow table → typed columns → tasks.

Each module imports only earlier ones: limits; sheet; headers; the formats (delimited, workbooks, frames,
structures); sources; values, units and codes; numbers, dates and categories; columns; labels, tasks,
carrying and suspects; labelled_rows for training and new_rows for prediction; recipe.
"""
