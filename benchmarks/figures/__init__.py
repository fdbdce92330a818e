"""The published figures: `results.jsonl`, and the tables that the docs make of it."""
