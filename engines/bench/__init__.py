"""The benchmarks behind `python -m engines.bench`. Only that command is public.

`suites` has what is asked, `contenders` has who takes part, and `harness` has how they are run and reported.
"""
