"""Locations that are given by URL: S3, and any other filesystem that fsspec has a driver for."""
