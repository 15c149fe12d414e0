"""`python -m roundel` is the `roundel` command."""

from roundel.cli import main

main()
