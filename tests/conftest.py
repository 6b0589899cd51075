from tests.s3 import s3, s3_server, s3_stays_on_loopback  # noqa: F401
