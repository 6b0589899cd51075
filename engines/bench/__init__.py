"""`python -m engines.bench`. Nothing in this package is a public interface."""
