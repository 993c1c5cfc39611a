"""Users' rows as checked batches: where they come from, and which of them are held out."""
