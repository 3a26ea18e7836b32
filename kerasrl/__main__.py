"""`python -m kerasrl` is the `kerasrl` command."""

from kerasrl.commands.main import main

if __name__ == "__main__":
    main()
