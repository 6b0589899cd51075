"""`python -m engines` is the `zero-ckpt` command."""

from engines.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
