"""`python -m zero_core.bench`, which is another name for `python -m engines.bench --zero`."""
