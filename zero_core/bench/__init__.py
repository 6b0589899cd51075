"""`python -m zero_core.bench`. Nothing in this package is a public interface."""
