# Its tests are run by tests/test_add_ons.py, in an environment where those add-ons are installed.
collect_ignore = ["released_add_ons"]
