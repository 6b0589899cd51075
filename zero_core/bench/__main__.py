from zero_core.bench.command import main

if __name__ == "__main__":
    raise SystemExit(main())
