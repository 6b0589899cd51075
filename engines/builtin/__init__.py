"""The engines and the compressor that come with the library. They use only `engines.sdk`, as add-ons do."""
