"""A user's table: file → one Arrow table → typed columns → tasks."""
