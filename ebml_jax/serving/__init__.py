"""The models that users hold: batches of ragged tasks, tables in and out, and the export."""
