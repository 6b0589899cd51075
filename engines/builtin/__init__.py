"""The four engines that come with the library. They use only `engines.sdk`, as an add-on does."""
