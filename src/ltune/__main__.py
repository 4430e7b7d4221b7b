"""`python -m ltune`, which is also what `torchrun -m ltune` starts."""

from ltune.cli.main import main

if __name__ == "__main__":
    main()
