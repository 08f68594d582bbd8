"""The messages of the API, generated from proto/hone/v1 by generate.py."""
